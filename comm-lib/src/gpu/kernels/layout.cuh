// What the host and the kernels agree on. layout.rs has the other side, documents the fields and
// defines the constants.

enum Fault : u32 { NO_FAULT, STOPPED, TIMED_OUT, PEER_GONE, DISAGREED, OVERLAPPED };
enum Protocol : u32 { USE_LL, USE_LL128, USE_SIMPLE };
enum Phase : u32 { POST = 1, WORK = 2, END = 4 };

// The lanes of sends, by peer, are followed by those of receives and then that of collectives.
constexpr u32 COLLECTIVE_LANE = 2 * MAX_RANKS;

struct Waiting {
  u64 number, signature, seen_ms, gate;
};

struct Status {
  u32 stop, gone;
  u64 now_ms, timeout_ms, released;
  u32 fault, lane;
  u64 peer, number, mine, theirs;
  u64 gate;
  Waiting waiting[COLLECTIVE_LANE + 1];
};

struct Board {
  u32 bells[MAX_RANKS];
  u64 arrivals[MAX_RANKS];
};

// A rank's own GPU memory starts with this. Its inboxes, rings and staging buffer follow.
struct Control {
  // Twice the turns that each block of a collective has finished, plus one while it is in one.
  u64 turns[MAX_BLOCKS];
  // Both count what came before the running kernel, until that ends.
  u64 calls[COLLECTIVE_LANE + 1], chunks[COLLECTIVE_LANE];
  // Where each warp takes up its sends or receives again, after a gate.
  u64 cursors[MAX_WORKERS];
  u64 gates;
  u32 failed, begun_blocks, served_peers;
};
static_assert(sizeof(Control) <= CONTROL_BYTES, "");

struct Team {
  char* arenas[MAX_RANKS];
  volatile Status* status;
  volatile Board* board;
  u64 rings_offset, slot_bytes;
  u32 rank, ranks;

  DEVICE Control* control() const { return reinterpret_cast<Control*>(arenas[rank]); }
  DEVICE bool has_failed() const { return *const_cast<volatile u32*>(&control()->failed); }
};

struct Ranks {
  u32 first, count;

  DEVICE bool has(u32 rank) const { return rank - first < count; }
};

struct Collective {
  Team team;
  u64 send, recv, bytes, send_stride, recv_stride, signature, free_bits, factor;
  Ranks senders, receivers;
  u32 op, factor_is_address, phases, ends_call;
};

struct Transfer {
  u64 address, bytes, signature;
  u32 chunk_bytes, protocol;
};

struct Lane {
  u16 index, first_worker, workers, first_transfer, transfers;
};

struct Messages {
  Team team;
  const Transfer* table;
  u32 lane_count, phases;
  Lane lanes[MAX_TRANSFERS];
  Transfer transfers[MAX_TRANSFERS];

  DEVICE Transfer transfer(const Lane& lane, u32 index) const {
    if (table) return table[lane.first_transfer + index];
    return transfers[lane.first_transfer + index];
  }
};

struct TablePart {
  Transfer* to;
  u64 count;
  Transfer transfers[STORED_TRANSFERS];
};

struct Rows {
  u64 from, to, bytes, count, from_stride, to_stride;
};

struct Stage {
  Rows rows;
  const volatile Control* control;
};

struct Desk {
  u64 stop, ticket, serial, is_over;
  Rows rows;
  u64 done[RELAY_BLOCKS];
};

struct Errand {
  volatile Desk* desk;
  u64 ticket;
};

static_assert(sizeof(Collective) == COLLECTIVE_SIZE && sizeof(Messages) == MESSAGES_SIZE, "");
static_assert(sizeof(Status) == STATUS_SIZE && sizeof(Desk) == DESK_SIZE, "");
