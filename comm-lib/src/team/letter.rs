//! A message in shared memory, with one writer, in each of the three protocols.

use std::cell::UnsafeCell;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::config::choices::Protocol;
use crate::signature::Signature;

/// So many bytes share a cache line with the letter's own flag, and need no other.
pub(crate) const INLINE_BYTES: usize = 48;
pub(crate) const WORD_BYTES: usize = 4;
pub(crate) const LINE_BYTES: usize = 120;

#[repr(C, align(128))]
pub(crate) struct Aligned<T>(pub T);

#[repr(C, align(128))]
struct Line {
    flag: AtomicU64,
    data: UnsafeCell<[u8; LINE_BYTES]>,
}

/// Each protocol has a place of its own, or one's data could pass for another's flags.
#[repr(C, align(128))]
pub(crate) struct Letter<const BYTES: usize, const WORDS: usize, const LINES: usize> {
    sequence: AtomicU64,
    signature: AtomicU64,
    inline: UnsafeCell<[u8; INLINE_BYTES]>,
    bulk: Aligned<UnsafeCell<[u8; BYTES]>>,
    words: [AtomicU64; WORDS],
    lines: [Line; LINES],
}

/// Never zero. It repeats after 2^31 letters.
fn word_flag(sequence: u64) -> u64 {
    (sequence | 1 << 31) << 32
}

impl<const BYTES: usize, const WORDS: usize, const LINES: usize> Letter<BYTES, WORDS, LINES> {
    pub fn capacity(protocol: Protocol) -> usize {
        match protocol {
            Protocol::Ll => WORDS * WORD_BYTES,
            Protocol::Ll128 => LINES * LINE_BYTES,
            Protocol::Simple => BYTES,
        }
    }

    /// Where a payload is, if it has no flags inside.
    #[inline]
    pub fn plain(&self, protocol: Protocol, bytes: usize) -> Option<*mut u8> {
        assert!(bytes <= BYTES);
        match protocol {
            Protocol::Simple => Some(self.bulk.0.get().cast()),
            _ => (bytes <= INLINE_BYTES).then_some(self.inline.get().cast()),
        }
    }

    /// Makes the letter, and a plain payload, visible.
    #[inline]
    pub fn publish(&self, sequence: u64, signature: Signature) {
        // No letter is skipped for more than 64 in a row, so none keeps a flag until it repeats.
        if sequence % (1 << 30) < 64 && sequence > 64 {
            self.words.iter().for_each(|word| word.store(0, Ordering::Relaxed));
        }
        self.signature.store(signature.0, Ordering::Relaxed);
        self.sequence.store(sequence, Ordering::Release);
    }

    /// The signature, once letter number `sequence` has been published.
    #[inline]
    pub fn peek(&self, sequence: u64) -> Option<Signature> {
        (self.sequence.load(Ordering::Acquire) == sequence)
            .then(|| Signature(self.signature.load(Ordering::Relaxed)))
    }

    /// Writes a payload that is not plain, after [`publish`](Self::publish).
    ///
    /// # Safety
    /// This thread is the only writer, and all readers are done with the previous payload.
    pub unsafe fn encode(&self, sequence: u64, protocol: Protocol, payload: &[u8]) {
        assert!(payload.len() <= Self::capacity(protocol));
        if protocol == Protocol::Ll {
            for (word, data) in self.words.iter().zip(payload.chunks(WORD_BYTES)) {
                let data = data.iter().rev().fold(0, |word, byte| word << 8 | u64::from(*byte));
                word.store(word_flag(sequence) | data, Ordering::Relaxed);
            }
            return;
        }
        for (line, data) in self.lines.iter().zip(payload.chunks(LINE_BYTES)) {
            // SAFETY: the caller's promise.
            unsafe { (&mut *line.data.get())[..data.len()].copy_from_slice(data) };
            line.flag.store(sequence, Ordering::Release);
        }
    }

    /// Reads what has arrived of such a payload, from `done` on. True when that is all of it.
    ///
    /// # Safety
    /// The writer leaves the payload alone until this reader has told it otherwise.
    pub unsafe fn decode(
        &self,
        sequence: u64,
        protocol: Protocol,
        payload: &mut [u8],
        done: &mut usize,
    ) -> bool {
        let length = payload.len();
        if protocol == Protocol::Ll {
            for (word, data) in
                self.words[*done / WORD_BYTES..].iter().zip(payload[*done..].chunks_mut(WORD_BYTES))
            {
                let word = word.load(Ordering::Relaxed);
                if word >> 32 << 32 != word_flag(sequence) {
                    return false;
                }
                data.iter_mut().zip(word.to_le_bytes()).for_each(|(to, from)| *to = from);
                *done += data.len();
            }
            return *done == length;
        }
        for (line, data) in
            self.lines[*done / LINE_BYTES..].iter().zip(payload[*done..].chunks_mut(LINE_BYTES))
        {
            if line.flag.load(Ordering::Acquire) != sequence {
                return false;
            }
            // SAFETY: the caller's promise, and the flag says that the line is written.
            data.copy_from_slice(unsafe { &(&*line.data.get())[..data.len()] });
            *done += data.len();
        }
        *done == length
    }
}
