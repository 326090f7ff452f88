// The kernel of a call that goes through the host. It hands in its ticket, and then copies what the
// relay thread asks for, until that says that the call is over. So the thread needs no driver call,
// any of which could wait for this very stream.

DEVICE void serve(const Errand& errand) {
  volatile Desk& desk = *errand.desk;
  __shared__ Rows rows;
  u64 serial = 0;
  if (threadIdx.x == 0) {
    serial = desk.done[blockIdx.x];
    if (blockIdx.x == 0) desk.ticket = errand.ticket;
  }
  for (;;) {
    bool goes_on = true;
    if (threadIdx.x == 0) {
      while (desk.serial == serial && (goes_on = !desk.stop)) {}
      serial++;
      __threadfence_system();
      const volatile Rows& asked = desk.rows;
      rows = {asked.from, asked.to, asked.bytes, asked.count, asked.from_stride, asked.to_stride};
      if (goes_on && desk.is_over) {
        desk.done[blockIdx.x] = serial;
        goes_on = false;
      }
    }
    if (!__syncthreads_and(goes_on)) return;
    copy_rows(rows);
    __syncthreads();
    if (threadIdx.x == 0) {
      __threadfence_system();
      desk.done[blockIdx.x] = serial;
    }
  }
}
