// How the kernels of one call, one for each rank, talk to each other. Block b of a rank only ever
// deals with block b of the others.
//
// A message is a line: 8 bytes of data with a flag in each half. The flag is the block's count of
// calls, which lives in GPU memory, so a replayed graph makes new flags. Calls alternate between
// two inboxes. That is enough, because no block ends a call before all its peers have begun it.
//
// layout.rs has the other side of these structs, and defines the constants.

enum Fault : u32 { NO_FAULT, STOPPED, TIMED_OUT, PEER_GONE, DISAGREED, OVERLAPPED };

// In pinned host memory.
struct Status {
  u32 stop, gone;
  u32 fault, peer;
  u64 call, mine, theirs;
};

enum Line : u32 { SIGNATURE, SEND_POINTER, RECV_POINTER, DONE, FIRST_DATA };
static_assert(FIRST_DATA == CONTROL_LINES, "");

// A rank's own GPU memory starts with this. Its inboxes and its staging buffer follow.
struct Control {
  // Twice the calls that each block has finished, plus one while it is in a call.
  u64 turns[MAX_BLOCKS];
  u32 failed;
};
static_assert(sizeof(Control) <= CONTROL_BYTES, "");

struct Args {
  u64 send, recv, count, signature;
  u64 timeout_ns, staging_offset;
  volatile Status* status;
  u32 rank, ranks, op;
  char* arenas[MAX_RANKS];
};

struct Meeting {
  const Args& args;
  u64 call;
  u32 flag;

  DEVICE Control* control() const { return reinterpret_cast<Control*>(args.arenas[args.rank]); }

  DEVICE Words* line(u32 to, u32 from, u32 index) const {
    u32 inbox = (blockIdx.x * 2 + flag % 2) * args.ranks + from;
    return reinterpret_cast<Words*>(args.arenas[to] + CONTROL_BYTES) + inbox * INBOX_LINES + index;
  }

  DEVICE bool has_failed() const { return *const_cast<volatile u32*>(&control()->failed); }

  // Called by the whole block. False if the communicator has failed.
  DEVICE bool begin() {
    __shared__ u64 turn;
    if (threadIdx.x == 0) {
      bool failed = has_failed();
      turn = atomicAdd(&control()->turns[blockIdx.x], 1) | failed;
    }
    __syncthreads();
    call = turn / 2 + 1;
    flag = u32(call) | 1u << 31;
    if (turn % 2 == 0) return true;
    fail(OVERLAPPED, args.rank);
    return false;
  }

  // Called by the whole block, once it has read all that it will from its inbox.
  DEVICE void end() const {
    if (threadIdx.x == 0) control()->turns[blockIdx.x] = call * 2;
    // Flags repeat after 2^31 calls. By then, no line may still hold the old one.
    if (call % (1 << 30) < 2) {
      for (u32 i = threadIdx.x; i < args.ranks * INBOX_LINES; i += blockDim.x) {
        store_relaxed(line(args.rank, 0, i), {});
      }
    }
  }

  DEVICE void post(u32 to, u32 index, u64 data) const {
    u64 tag = u64(flag) << 32;
    store_relaxed(line(to, args.rank, index), {tag | u32(data), tag | data >> 32});
  }

  DEVICE bool is_fresh(Words words) const { return words.low >> 32 == flag && words.high >> 32 == flag; }

  static DEVICE u64 data_of(Words words) { return words.high << 32 | u32(words.low); }

  // Records the first fault for the host, and makes every waiting thread of this rank give up.
  DEVICE void fail(Fault fault, u32 peer, u64 theirs = 0) const {
    if (atomicExch(&control()->failed, 1)) return;
    args.status->peer = peer;
    args.status->call = call;
    args.status->mine = args.signature;
    args.status->theirs = theirs;
    __threadfence_system();
    args.status->fault = fault;
  }
};

// Bounds one wait. It looks at host memory rarely, because that takes microseconds.
struct Patience {
  u32 polls = 0;
  u32 gone = 0;
  u64 started = 0;

  DEVICE bool lasts(const Meeting& meeting, u32 peer) {
    if (++polls % 512 != 0) return true;
    if (meeting.has_failed()) return false;
    u64 now = nanoseconds();
    if (started == 0) started = now;
    // `gone` is from the last look: a peer may have posted just before it went.
    Fault fault = gone >> peer & 1                          ? PEER_GONE
                  : meeting.args.status->stop               ? STOPPED
                  : now - started > meeting.args.timeout_ns ? TIMED_OUT
                                                            : NO_FAULT;
    gone = meeting.args.status->gone;
    if (fault != NO_FAULT) meeting.fail(fault, peer);
    return fault == NO_FAULT;
  }
};

// Waits for a line from `peer`, and then for nothing that the peer wrote before it.
DEVICE bool receive(const Meeting& meeting, u32 peer, u32 index, u64& data) {
  const Words* line = meeting.line(meeting.args.rank, peer, index);
  Patience patience;
  Words words;
  while (!meeting.is_fresh(words = load_acquire(line))) {
    if (!patience.lasts(meeting, peer)) return false;
  }
  data = Meeting::data_of(words);
  return true;
}

DEVICE bool agree_on_call(const Meeting& meeting, u32 peer) {
  u64 theirs;
  meeting.post(peer, SIGNATURE, meeting.args.signature);
  if (!receive(meeting, peer, SIGNATURE, theirs)) return false;
  if (theirs != meeting.args.signature) meeting.fail(DISAGREED, peer, theirs);
  return theirs == meeting.args.signature;
}
