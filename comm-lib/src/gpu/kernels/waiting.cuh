// How a kernel waits for a peer, tells the host about it, and gives up.

// One call of this rank, as errors name it.
struct Call {
  const Team& team;
  u64 signature;
  u32 lane;
  // A collective looks its number up only when it must tell it.
  u64 known_number = 0;

  DEVICE u64 number() const { return known_number ? known_number : *const_cast<volatile u64*>(&team.control()->calls[lane]) + 1; }

  DEVICE volatile Waiting& report() const {
    volatile Waiting& waiting = team.status->waiting[lane];
    waiting.number = number();
    waiting.signature = signature;
    __threadfence_system();
    return waiting;
  }

  // Records the first fault for the host, and makes every waiting thread of this rank give up.
  // The first thread then holds the stream until an abort, so that no later work runs on the output.
  DEVICE void fail(Fault fault, u32 peer, u64 theirs = 0) const {
    if (atomicExch(&team.control()->failed, 1)) return;
    volatile Status& status = *team.status;
    status.lane = lane;
    status.peer = peer;
    status.number = number();
    status.mine = signature;
    status.theirs = theirs;
    __threadfence_system();
    status.fault = fault;
    while (!status.released) pause_thread();
  }
};

// Bounds one wait, by the watchdog's clock. It looks at host memory rarely, because that takes
// microseconds.
struct Patience {
  u32 polls = 0;
  u32 gone = 0;
  u64 started = 0;

  DEVICE bool lasts(const Call& call, u32 peer) {
    if (++polls % 512 != 0) return true;
    if (call.team.has_failed()) return false;
    volatile Status& status = *call.team.status;
    const u64 now = status.now_ms;
    if (started == 0) started = now;
    if (now != started && status.waiting[call.lane].seen_ms != now) call.report().seen_ms = now;
    // `gone` is from the last look: a peer may have posted just before it went.
    const Fault fault = gone >> peer & 1                    ? PEER_GONE
                        : status.stop                       ? STOPPED
                        : now - started > status.timeout_ms ? TIMED_OUT
                                                            : NO_FAULT;
    gone = status.gone;
    if (fault != NO_FAULT) call.fail(fault, peer);
    return fault == NO_FAULT;
  }
};
