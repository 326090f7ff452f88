//! Other people's reports.
