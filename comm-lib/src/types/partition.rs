use std::collections::HashMap;
use std::hash::Hash;

/// A communicator's ranks, divided into parts such as nodes. Parts are numbered in the order of
/// their first ranks, and each lists its ranks in order.
pub(crate) struct Partition {
    /// All ranks, part by part.
    order: Vec<u32>,
    /// Where each part starts in `order`, and then its length.
    starts: Vec<u32>,
    /// By rank: its part, and its index in `order`.
    places: Vec<[u32; 2]>,
}

impl Partition {
    /// Ranks with equal keys form a part.
    pub fn by<K: Hash + Eq>(keys: impl Iterator<Item = K>) -> Self {
        let (mut parts, mut starts, mut places) = (HashMap::new(), vec![0], Vec::new());
        for key in keys {
            let new = parts.len();
            let part = *parts.entry(key).or_insert(new);
            starts.extend((part == new).then_some(0));
            places.push([part as u32, starts[part + 1]]);
            starts[part + 1] += 1;
        }
        (1..starts.len()).for_each(|part| starts[part] += starts[part - 1]);
        let mut order = vec![0; places.len()];
        for (rank, [part, position]) in places.iter_mut().enumerate() {
            *position += starts[*part as usize];
            order[*position as usize] = rank as u32;
        }
        Self { order, starts, places }
    }

    /// The number of parts.
    pub fn len(&self) -> usize {
        self.starts.len() - 1
    }

    #[inline]
    pub fn part_of(&self, rank: usize) -> usize {
        self.places[rank][0] as usize
    }

    /// The number of ranks in all parts before `part`, which may be [`len`](Self::len).
    #[inline]
    pub fn start(&self, part: usize) -> usize {
        self.starts[part] as usize
    }

    #[inline]
    pub fn size(&self, part: usize) -> usize {
        self.start(part + 1) - self.start(part)
    }

    /// The number of ranks that come before `rank`, part by part.
    #[inline]
    pub fn position(&self, rank: usize) -> usize {
        self.places[rank][1] as usize
    }

    /// The index of `rank` in its part.
    #[inline]
    pub fn index(&self, rank: usize) -> usize {
        self.position(rank) - self.start(self.part_of(rank))
    }

    pub fn member(&self, part: usize, index: usize) -> usize {
        self.ranks_of(part)[index] as usize
    }

    pub fn ranks_of(&self, part: usize) -> &[u32] {
        &self.order[self.start(part)..self.start(part + 1)]
    }

    pub fn members(&self, part: usize) -> impl Iterator<Item = usize> + Clone {
        self.ranks_of(part).iter().map(|rank| *rank as usize)
    }
}
