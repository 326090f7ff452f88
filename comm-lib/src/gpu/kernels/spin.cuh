// How a kernel spins for a peer, reports that to the host, and gives up.

// One call of this rank, as errors name it.
struct Call {
  const DevComm& comm;
  u64 signature;
  u32 queue;
  // 0 for a collective, which reads its number only when it has to report it.
  u64 known_number = 0;

  DEVICE u64 number() const { return known_number ? known_number : *const_cast<volatile u64*>(&state_of(comm)->calls[queue]) + 1; }

  DEVICE volatile WaitStatus& report() const {
    volatile WaitStatus& waiting = comm.status->waiting[queue];
    waiting.number = number();
    waiting.signature = signature;
    __threadfence_system();
    return waiting;
  }

  // Records the first fault for the host, and makes every waiting thread of this rank give up.
  // The first thread then holds the stream until an abort, so that no later work runs on the output.
  DEVICE void fail(u32 fault, u32 peer, u64 theirs = 0) const {
    if (atomicExch(&state_of(comm)->failed, 1)) return;
    volatile HostStatus& status = *comm.status;
    status.queue = queue;
    status.peer = peer;
    status.number = number();
    status.mine = signature;
    status.theirs = theirs;
    __threadfence_system();
    status.fault = fault;
    while (!status.released) pause_thread();
  }
};

// Bounds one spin, by the watchdog's clock. It reads host memory rarely, because that takes
// microseconds.
struct SpinTimeout {
  u32 polls = 0;
  u32 gone = 0;
  u64 started = 0;

  DEVICE bool may_continue(const Call& call, u32 peer) {
    if (++polls % 512 != 0) return true;
    if (has_failed(call.comm)) return false;
    volatile HostStatus& status = *call.comm.status;
    const u64 now = status.now_ms;
    if (started == 0) started = now;
    if (now != started && status.waiting[call.queue].seen_ms != now) call.report().seen_ms = now;
    // `gone` is from the previous read, since a peer may have posted just before it went.
    const u32 fault = gone >> peer & 1                    ? PEER_GONE
                        : status.stop                       ? STOPPED
                        : now - started > status.timeout_ms ? TIMED_OUT
                                                            : NO_FAULT;
    gone = status.gone;
    if (fault != NO_FAULT) call.fail(fault, peer);
    return fault == NO_FAULT;
  }
};
