//! A test has the outcome that its runner gives it, and no pass without proof that it ran.
