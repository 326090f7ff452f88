//! One message in shared memory, with one writer, in each of the three protocols. The writer must
//! not reuse a slot until its readers have finished with it.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};
use std::time::Duration;

use bytemuck::Zeroable;
use rustix::thread::futex;

use crate::collective::Signature;
use crate::os::memory::{Input, Output, SharedBytes};
use crate::types::Protocol;

/// A payload of up to this size shares a cache line with the slot's sequence number.
pub(crate) const INLINE_BYTES: usize = 48;
/// The data in one LL word, and in one LL128 line.
pub(super) const WORD_BYTES: usize = 4;
pub(super) const LINE_BYTES: usize = 120;
const SEQUENCE_BITS: u32 = 55;

#[repr(C, align(128))]
#[derive(Zeroable)]
struct Line {
    flag: AtomicU64,
    data: SharedBytes<LINE_BYTES>,
}

/// Each protocol has an area of its own, or one protocol's data could pass for another's flags.
#[repr(C, align(128))]
#[derive(Zeroable)]
pub(crate) struct Slot<const BYTES: usize, const WORDS: usize, const LINES: usize> {
    /// Its top bits hold the part of the signature that the next word lacks.
    sequence: AtomicU64,
    signature: AtomicU64,
    inline: SharedBytes<INLINE_BYTES>,
    /// A futex, which is 1 while a reader may be blocked.
    has_sleepers: AtomicU32,
    _padding: [u8; 60],
    simple: SharedBytes<BYTES>,
    words: [AtomicU64; WORDS],
    lines: [Line; LINES],
}

/// Never zero. It repeats after 2^31 messages.
fn ll_flag(sequence: u64) -> u64 {
    (sequence | 1 << 31) << 32
}

impl<const BYTES: usize, const WORDS: usize, const LINES: usize> Slot<BYTES, WORDS, LINES> {
    pub fn capacity(protocol: Protocol) -> usize {
        match protocol {
            Protocol::Ll => WORDS * WORD_BYTES,
            Protocol::Ll128 => LINES * LINE_BYTES,
            Protocol::Simple => BYTES,
        }
    }

    /// The place of a payload that has no flags inside. Any other must be encoded.
    #[inline]
    pub fn plain(&self, protocol: Protocol, bytes: usize) -> Option<Output<'_>> {
        match protocol {
            Protocol::Simple => Some(self.simple.view().slice(0..bytes)),
            _ => (bytes <= INLINE_BYTES).then(|| self.inline.view().slice(0..bytes)),
        }
    }

    /// The place of a payload in the Simple protocol.
    pub fn whole(&self) -> Output<'_> {
        self.simple.view()
    }

    /// Makes the signature, and a plain payload, visible to readers.
    #[inline]
    pub fn publish(&self, sequence: u64, signature: Signature) {
        // Clears old LL flags before they repeat. Every slot is used within any 64 messages.
        if sequence % (1 << 30) < 64 && sequence > 64 {
            self.words.iter().for_each(|word| word.store(0, Ordering::Relaxed));
        }
        self.signature.store(signature.word, Ordering::Relaxed);
        self.sequence.store(signature.high_rank << SEQUENCE_BITS | sequence, Ordering::Release);
    }

    /// The signature, once message number `sequence` has been published.
    #[inline]
    pub fn peek(&self, sequence: u64) -> Option<Signature> {
        let published = self.sequence.load(Ordering::Acquire);
        (published % (1 << SEQUENCE_BITS) == sequence).then(|| Signature {
            word: self.signature.load(Ordering::Relaxed),
            high_rank: published >> SEQUENCE_BITS,
        })
    }

    /// Waits for message number `sequence`, for at most `longest`. Its writer must [`wake`](Self::wake).
    pub fn block(&self, sequence: u64, longest: Duration) {
        self.has_sleepers.store(1, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        if self.peek(sequence).is_none() {
            // However the wait ends, the reader looks again.
            let _ = futex::wait(
                &self.has_sleepers,
                futex::Flags::empty(),
                1,
                longest.try_into().ok().as_ref(),
            );
        }
    }

    /// Ends the readers' waits for what has been published.
    pub fn wake(&self) {
        fence(Ordering::SeqCst);
        if self.has_sleepers.load(Ordering::Relaxed) != 0 {
            self.has_sleepers.store(0, Ordering::Relaxed);
            let _ = futex::wake(&self.has_sleepers, futex::Flags::empty(), i32::MAX as u32);
        }
    }

    /// Writes an LL or LL128 payload, after [`publish`](Self::publish).
    pub fn encode(&self, sequence: u64, protocol: Protocol, payload: Input) {
        assert!(payload.len() <= Self::capacity(protocol));
        payload.with_slice(|payload| {
            if protocol == Protocol::Ll {
                for (word, data) in self.words.iter().zip(payload.chunks(WORD_BYTES)) {
                    let data = data.iter().rev().fold(0, |word, byte| word << 8 | u64::from(*byte));
                    word.store(ll_flag(sequence) | data, Ordering::Relaxed);
                }
                return;
            }
            for (line, data) in self.lines.iter().zip(payload.chunks(LINE_BYTES)) {
                line.data.view().slice(0..data.len()).copy_from(Input::new(data));
                line.flag.store(sequence, Ordering::Release);
            }
        })
    }

    /// Reads what has arrived of such a payload, from byte `done` on. Returns whether it is complete.
    pub fn decode(
        &self,
        sequence: u64,
        protocol: Protocol,
        payload: Output,
        done: &mut usize,
    ) -> bool {
        payload.with_slice(|payload| {
            let rest = &mut payload[*done..];
            if protocol == Protocol::Ll {
                for (word, data) in
                    self.words[*done / WORD_BYTES..].iter().zip(rest.chunks_mut(WORD_BYTES))
                {
                    let word = word.load(Ordering::Relaxed);
                    if word >> 32 << 32 != ll_flag(sequence) {
                        return;
                    }
                    data.iter_mut().zip(word.to_le_bytes()).for_each(|(to, from)| *to = from);
                    *done += data.len();
                }
                return;
            }
            for (line, data) in
                self.lines[*done / LINE_BYTES..].iter().zip(rest.chunks_mut(LINE_BYTES))
            {
                if line.flag.load(Ordering::Acquire) != sequence {
                    return;
                }
                let arrived = line.data.view().slice(0..data.len());
                Output::new(data).copy_from(arrived.input());
                *done += data.len();
            }
        });
        *done == payload.len()
    }
}
