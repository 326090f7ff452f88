//! How two ends prove that they know a secret, without sending it.
//!
//! The listener sends a random challenge. The client sends a request, signed together with the
//! challenge. The listener answers with its own signature of both.

use bytemuck::{Pod, Zeroable};
use hmac::{Hmac, Mac};
use sha2::Sha256;

pub(crate) type Secret = [u8; 16];
pub(super) type Challenge = [u8; 16];
pub(super) type Proof = [u8; 32];

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct AuthRequest {
    nonce: [u8; 16],
    body: [u8; 128],
    proof: Proof,
}

impl AuthRequest {
    pub fn new(secret: &Secret, challenge: &Challenge, nonce: [u8; 16], body: &[u8]) -> Self {
        let mut request = Self { nonce, ..Self::zeroed() };
        request.body[..body.len()].copy_from_slice(body);
        request.proof = request.signer(b"calls", secret, challenge).finalize().into_bytes().into();
        request
    }

    fn signer(&self, role: &[u8; 5], secret: &Secret, challenge: &Challenge) -> Hmac<Sha256> {
        let signer = Hmac::new_from_slice(secret).expect("any length of key");
        [&role[..], challenge, &self.nonce, &self.body].into_iter().fold(signer, Mac::chain_update)
    }

    /// The request's body, which is not authenticated until `verify` succeeds.
    pub fn body<T: Pod>(&self) -> T {
        bytemuck::pod_read_unaligned(&self.body[..size_of::<T>()])
    }

    /// Returns the answer, if the client knows the secret.
    pub fn verify(&self, secret: &Secret, challenge: &Challenge) -> Option<Proof> {
        self.signer(b"calls", secret, challenge).verify_slice(&self.proof).ok()?;
        Some(self.signer(b"hears", secret, challenge).finalize().into_bytes().into())
    }

    pub fn is_answered_by(&self, answer: &[u8], secret: &Secret, challenge: &Challenge) -> bool {
        self.signer(b"hears", secret, challenge).verify_slice(answer).is_ok()
    }
}
