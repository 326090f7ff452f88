// Helpers for the structs of layout.cuh, which is generated from layout.rs.

constexpr u32 SIMPLE_THREADS = ONE_CONTEXT ? MAX_THREADS : PIPELINE_THREADS;
// Sent in place of the address of a buffer that the receiver cannot reach.
constexpr u64 NOT_SHARED = ~u64(0);

DEVICE DeviceState* state_of(const DevComm& comm, u32 rank) { return reinterpret_cast<DeviceState*>(comm.arenas[rank]); }
DEVICE DeviceState* state_of(const DevComm& comm) { return state_of(comm, comm.rank); }
DEVICE bool has_failed(const DevComm& comm) { return *const_cast<volatile u32*>(&state_of(comm)->failed); }
DEVICE bool contains(const RankRange& range, u32 rank) { return rank - range.first < range.count; }

DEVICE Transfer transfer_at(const SendRecvArgs& args, const PeerQueue& queue, u32 index) {
  if (args.table) return args.table[queue.first_transfer + index];
  return args.transfers[queue.first_transfer + index];
}
