// What a block moves in each round of the pipeline.
//
// The call is cut into steps, and each step passes through up to three stages:
//
//   push     copies pieces of the input into the slots of the ranks that need them
//   combine  reduces or copies the pieces that have arrived, into the output
//   collect  copies the results that the other owners have forwarded, into the output
//
// Only calls with owners have the third stage. In those, each owner combines one piece of a step
// for all ranks, and forwards the result. Round r pushes step r, combines step r - LAG and collects
// step r - 2 LAG.

struct PieceCopy {
  u64 from, to;
  u32 bytes;
};

// In shared memory. One warp works the addresses out, which leaves the others' registers to the data.
struct RoundWork {
  // The first `pushes` read the input, and the rest write the output.
  PieceCopy copies[2 * MAX_P2P_RANKS];
  u32 pushes, copy_count;
  // One piece that is reduced from a source for each rank, or else copied from the first source.
  u64 sources[MAX_P2P_RANKS], targets[MAX_P2P_RANKS];
  u32 target_count, bytes;
};

// Used by one warp, in which each lane deals with one rank.
template <class T> struct RoundPlanner {
  const SimpleArgs& simple;
  const CollectiveArgs& args;
  // The rounds that were counted before this call.
  u64 earlier_rounds;

  // A range of the call's count, in bytes.
  struct Piece {
    u64 offset;
    u32 bytes;
  };

  // This lane's rank among `count` of a range, and its index in the range.
  struct Member {
    u32 count, index, rank;
  };

  static DEVICE u32 lane() { return threadIdx.x % WARP; }
  static DEVICE u32 wrapped(u32 value, u32 limit) { return value < limit ? value : value - limit; }
  DEVICE u32 rank() const { return args.comm.rank; }
  DEVICE bool has_owners() const { return simple.owners.count != 0; }

  // A range of owners may wrap around.
  DEVICE u32 own_index(RankRange range) const { return wrapped(rank() + args.comm.ranks - range.first, args.comm.ranks); }
  DEVICE bool is_in(RankRange range) const { return own_index(range) < range.count; }

  // The lanes begin after this rank, so that the ranks do not all write to the same peer first.
  DEVICE Member member_of(RankRange range, bool includes_self) const {
    const u32 index = is_in(range) ? wrapped(own_index(range) + 1 + lane(), range.count) : lane();
    return {range.count - (is_in(range) && !includes_self), index, wrapped(range.first + index, args.comm.ranks)};
  }

  // This block's part of a step. In a call with owners, the part that `owners` of them combine.
  DEVICE Piece piece(u32 step, u32 first_owner, u32 owners = 1) const {
    const u64 index = u64(step) * gridDim.x + blockIdx.x;
    const u64 offset = (has_owners() ? index * simple.owners.count + first_owner : index) * simple.piece_bytes;
    return {offset, offset < args.bytes ? u32(min_of<u64>(args.bytes - offset, owners * simple.piece_bytes)) : 0};
  }

  DEVICE u64 slot(u32 reader, u32 round) const {
    const u32 index = blockIdx.x * 2 * LAG + (u32(earlier_rounds) + round) % (2 * LAG);
    return u64(args.comm.arenas[reader]) + simple.slots_offset + index * simple.slot_bytes;
  }

  // A slot has a place for the piece that each rank pushes, and then for the one that each forwards.
  DEVICE u64 pushed(u32 reader, u32 step, u32 writer) const { return slot(reader, step) + writer * simple.piece_bytes; }
  DEVICE u64 forwarded(u32 reader, u32 step, u32 writer) const { return pushed(reader, step + LAG, args.comm.ranks + writer); }

  // The ranks that get an owner's result. A broadcast's are its owners, since the root has the data.
  DEVICE RankRange readers() const { return REDUCES<T> ? args.receivers : simple.owners; }

  // Without a reduction, what a rank sends to itself goes straight into its output.
  DEVICE u64 pushed_or_kept(u32 reader, u32 step, Piece part) const {
    return reader != rank() ? pushed(reader, step, rank()) : args.recv + rank() * args.recv_stride + part.offset;
  }

  DEVICE void push(u32 step, RoundWork& work) const {
    if (!REDUCES<T> && !args.send_stride) {
      const Piece part = piece(step, 0, has_owners() ? simple.owners.count : 1);
      const Member to = member_of(has_owners() ? RankRange{rank(), 1} : args.receivers, true);
      if (lane() < to.count) work.targets[lane()] = pushed_or_kept(to.rank, step, part);
      work.sources[0] = args.send + part.offset, work.target_count = to.count, work.bytes = part.bytes;
      if (!has_owners()) return;
    }
    const Member to = member_of(has_owners() ? simple.owners : args.receivers, !REDUCES<T>);
    const Piece part = piece(step, to.index);
    if (lane() < to.count) work.copies[lane()] = {args.send + to.rank * args.send_stride + part.offset, pushed_or_kept(to.rank, step, part), part.bytes};
    work.pushes = work.copy_count = to.count;
  }

  DEVICE void combine(u32 step, RoundWork& work) const {
    const Piece part = piece(step, own_index(simple.owners));
    if (!REDUCES<T> && !has_owners()) {
      const Member from = member_of(args.senders, false);
      return copy_out(from, {pushed(rank(), step, from.rank), args.recv + from.rank * args.recv_stride + part.offset, part.bytes}, work);
    }
    const u32 sender = args.senders.first + lane();
    const Member to = member_of(has_owners() ? readers() : RankRange{rank(), 1}, true);
    if (lane() < args.senders.count) {
      work.sources[lane()] = sender == rank() ? args.send + rank() * args.send_stride + part.offset : pushed(rank(), step, sender);
    }
    if (lane() < to.count) work.targets[lane()] = to.rank == rank() ? args.recv + part.offset : forwarded(to.rank, step, rank());
    work.target_count = to.count, work.bytes = part.bytes;
  }

  DEVICE void collect(u32 step, RoundWork& work) const {
    const Member from = member_of(simple.owners, false);
    const Piece part = piece(step, from.index);
    copy_out(from, {forwarded(rank(), step, from.rank), args.recv + part.offset, part.bytes}, work);
  }

  static DEVICE void copy_out(Member from, PieceCopy copy, RoundWork& work) {
    if (lane() < from.count) work.copies[work.pushes + lane()] = copy;
    work.copy_count = work.pushes + from.count;
  }

  // A step before the first wraps around, and so is past the last.
  DEVICE void plan(u32 round, RoundWork& work) const {
    work.pushes = work.copy_count = work.bytes = 0;
    sync_warp();
    if (round < simple.steps && is_in(args.senders)) push(round, work);
    sync_warp();
    if (round - LAG < simple.steps && is_in(has_owners() ? simple.owners : args.receivers)) combine(round - LAG, work);
    if (round - 2 * LAG < simple.steps && has_owners() && is_in(readers())) collect(round - 2 * LAG, work);
  }
};
