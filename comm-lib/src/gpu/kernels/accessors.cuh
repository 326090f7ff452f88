// Helpers for the structs of layout.cuh, which is generated from layout.rs.

DEVICE DeviceState* state_of(const DevComm& comm) { return reinterpret_cast<DeviceState*>(comm.arenas[comm.rank]); }
DEVICE bool has_failed(const DevComm& comm) { return *const_cast<volatile u32*>(&state_of(comm)->failed); }
DEVICE bool contains(const RankRange& range, u32 rank) { return rank - range.first < range.count; }

DEVICE Transfer transfer_at(const SendRecvArgs& args, const PeerQueue& queue, u32 index) {
  if (args.table) return args.table[queue.first_transfer + index];
  return args.transfers[queue.first_transfer + index];
}
