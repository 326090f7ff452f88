// The kernel of a call that goes through the host. It posts its operation's id, and then does the
// copies that the proxy thread asks for until the call is done. So the thread needs no driver call,
// any of which could wait for this very stream.

DEVICE void run_proxy_copies(const ProxyArgs& args) {
  volatile ProxyMailbox& mailbox = *args.mailbox;
  __shared__ Copy2d rows;
  u64 serial = 0;
  if (threadIdx.x == 0) {
    serial = mailbox.done[blockIdx.x];
    if (blockIdx.x == 0) mailbox.op_id = args.op_id;
  }
  for (;;) {
    bool keep_running = true;
    if (threadIdx.x == 0) {
      while (mailbox.serial == serial && (keep_running = !mailbox.stop)) {}
      serial++;
      __threadfence_system();
      const volatile u64* asked = mailbox.rows;
      rows = {asked[0], asked[1], asked[2], asked[3], asked[4], asked[5]};
      if (keep_running && mailbox.is_done) {
        mailbox.done[blockIdx.x] = serial;
        keep_running = false;
      }
    }
    if (!__syncthreads_and(keep_running)) return;
    copy_rows(rows);
    __syncthreads();
    if (threadIdx.x == 0) {
      __threadfence_system();
      mailbox.done[blockIdx.x] = serial;
    }
  }
}
