//! How two ends prove that they know a secret, without sending it.
//!
//! The listener sends a random challenge. The caller sends a greeting, signed together with the
//! challenge, and the listener signs both in return.

use bytemuck::{Pod, Zeroable};
use hmac::{Hmac, Mac};
use sha2::Sha256;

pub(crate) type Secret = [u8; 16];
pub(super) type Challenge = [u8; 16];
pub(super) type Proof = [u8; 32];

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Greeting {
    nonce: [u8; 16],
    body: [u8; 128],
    proof: Proof,
}

impl Greeting {
    pub fn new(secret: &Secret, challenge: &Challenge, nonce: [u8; 16], body: &[u8]) -> Self {
        let mut greeting = Self { nonce, ..Self::zeroed() };
        greeting.body[..body.len()].copy_from_slice(body);
        greeting.proof =
            greeting.signer(b"calls", secret, challenge).finalize().into_bytes().into();
        greeting
    }

    fn signer(&self, role: &[u8; 5], secret: &Secret, challenge: &Challenge) -> Hmac<Sha256> {
        let signer = Hmac::new_from_slice(secret).expect("any length of key");
        [&role[..], challenge, &self.nonce, &self.body].into_iter().fold(signer, Mac::chain_update)
    }

    /// What the caller says, which nothing has proven yet.
    pub fn body<T: Pod>(&self) -> T {
        bytemuck::pod_read_unaligned(&self.body[..size_of::<T>()])
    }

    /// The answer, if the caller knows the secret.
    pub fn verify(&self, secret: &Secret, challenge: &Challenge) -> Option<Proof> {
        self.signer(b"calls", secret, challenge).verify_slice(&self.proof).ok()?;
        Some(self.signer(b"hears", secret, challenge).finalize().into_bytes().into())
    }

    pub fn is_answered_by(&self, answer: &[u8], secret: &Secret, challenge: &Challenge) -> bool {
        self.signer(b"hears", secret, challenge).verify_slice(answer).is_ok()
    }
}
