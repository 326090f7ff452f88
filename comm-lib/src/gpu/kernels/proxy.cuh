// The kernel of a call that the proxy runs. It posts its operation's id, and then each block works
// through its own FIFO of copies and reductions until the proxy ends the call. So the proxy needs no
// driver call, any of which could wait for this very stream, and a graph can replay the kernel.

constexpr u32 COMMAND_WORDS = sizeof(ProxyCommand) / 8;

DEVICE void run_copy(const ProxyCommand& command) {
  if (command.rows == 1) {
    return multicast({threadIdx.x, blockDim.x}, command.sources[0], command.target_count, Addresses{command.targets}, command.bytes);
  }
  for (u32 row = threadIdx.x / WARP; row < command.rows; row += blockDim.x / WARP) {
    copy_with_warp(command.sources[0] + row * command.source_stride, command.targets[0] + row * command.target_stride, command.bytes);
  }
}

template <class T> DEVICE void run_reduction(const ProxyCommand& command) {
  // A reduction looks up a factor for each source that it loads together.
  __shared__ u64 factors[4];
  if (command.op == PRE_MULTIPLIED_SUM) {
    if (threadIdx.x < 4) factors[threadIdx.x] = command.factor_is_address ? load<BitsOf<T>>(command.factor) : command.factor;
    __syncthreads();
  }
  const Arithmetic arithmetic = {command.op, command.source_count, command.first_factor, command.factor, command.count, command.unit};
  const Reduction<T> reduction = {arithmetic, factors, {threadIdx.x, blockDim.x}, {command.sources}, {command.targets}, command.target_count};
  reduction.template run<false>(command.bytes);
}

template <class T> DEVICE void run_proxy(const ProxyArgs& args) {
  __shared__ ProxyCommand command;
  __shared__ u64 first;
  volatile ProxyMailbox& mailbox = *args.mailbox;
  volatile ProxyFifo& fifo = mailbox.fifos[blockIdx.x];
  if (threadIdx.x == 0) {
    if (blockIdx.x == 0) mailbox.op_id = args.op_id;
    first = fifo.done;
  }
  // After a stop, the FIFO may hold an earlier call's commands.
  if (!__syncthreads_and(threadIdx.x != WARP || !mailbox.stop)) return;
  for (u64 serial = first, posted = serial;; serial++) {
    bool is_stopped = false;
    if (threadIdx.x == 0 && posted == serial) {
      // Each read of host memory takes a microsecond or more.
      for (u32 polls = 1; (posted = load_acquire(reinterpret_cast<const Words*>(const_cast<u64*>(&fifo.posted))).low) == serial && !is_stopped; polls++) {
        is_stopped = polls % 32 == 0 && mailbox.stop;
      }
    }
    if (!__syncthreads_and(!is_stopped)) return;
    if (threadIdx.x < COMMAND_WORDS) reinterpret_cast<u64*>(&command)[threadIdx.x] = fifo.commands[serial % FIFO_SLOTS][threadIdx.x];
    __syncthreads();
    const bool is_end = command.source_count == 0;
    if constexpr (REDUCES<T>) {
      if (command.reduces) run_reduction<T>(command);
    }
    if (!is_end && !command.reduces) run_copy(command);
    __syncthreads();
    if (threadIdx.x == 0) {
      if (!is_end) fence();
      fifo.done = serial + 1;
    }
    if (is_end) return;
  }
}
