// Products and sums need whole rows, which the team puts together in an exchange buffer: each
// thread posts its units, all pass a barrier, and all read. An exchange is
//
//   post ...;  arrive<Regions...>();  (unrelated work)  wait();  read ...
//
// There are two buffers, used in turn. A block that posts for the next step but one has passed a
// barrier with every other since they read this step's, so one barrier an exchange is enough.
//
// A `Region` is one part of the buffer: from OFFSET, rows of STRIDE bytes, in which each block has
// SHARE bytes. What nobody posts stays zero.

// Ahead of the buffers lie a grid's counter, with a cache line to itself, or a cluster's mailboxes.
constexpr int HEADER_BYTES = 128;
constexpr long long PATIENCE = 1LL << 35;  // cycles: about twenty seconds
constexpr unsigned LONGEST_POLL = 1 << 24;

struct Team : Thread {
  const int index = block_index() / BLOCKS, count = block_count() / BLOCKS;
  char* buffers;
  int buffer_offset = 0;
  unsigned barriers = 0;  // those that this block has arrived at

  DEVICE Team(const Arguments& call) : Thread(call) {
    if constexpr (GRID) {
      const long long bytes = HEADER_BYTES + 2 * BUFFER_BYTES;
      buffers = call.buffers + (pass_index() * count + index) * bytes + HEADER_BYTES;
    } else if constexpr (BUFFER_BYTES > 0) {
      buffers = shared_memory() + HEADER_BYTES;
      for (int at = thread_index() * 16; at < 2 * BUFFER_BYTES; at += THREADS * 16)
        *reinterpret_cast<Quad*>(buffers + at) = Quad{};
      if constexpr (CLUSTER) {
        if (thread_index() < 2) mailbox_open(mailbox(thread_index()));
        cluster_barrier();  // opened
      } else {
        block_barrier();  // zeroed
      }
    }
  }

  DEVICE void leave() const {
    if constexpr (CLUSTER) cluster_barrier();  // nothing is still on its way
  }

  DEVICE void swap_buffers() { buffer_offset = BUFFER_BYTES - buffer_offset; }
  DEVICE unsigned* counter() const { return reinterpret_cast<unsigned*>(buffers - HEADER_BYTES); }
  // Two take turns, since a block can send for the next barrier before this one has ended here.
  DEVICE Mailbox* mailbox(unsigned barrier) const {
    return reinterpret_cast<Mailbox*>(buffers - HEADER_BYTES) + barrier % 2;
  }

  template <class Region>
  DEVICE char* share(int row, int block) const {
    return buffers + buffer_offset + Region::OFFSET + row * Region::STRIDE + block * Region::SHARE;
  }

  template <class Number>
  DEVICE Number read(const char* from) const {
    const Number* number = reinterpret_cast<const Number*>(from);
    if constexpr (GRID) return grid_load(number);
    else return *number;
  }

  // In a cluster each block has its own buffers, and sends its share to the others.
  template <class Region>
  DEVICE void send() const {
    constexpr unsigned QUADS = Region::SHARE / 16, ALL = (BLOCKS - 1) * ROWS * QUADS;
    _Pragma("unroll 4")
    for (unsigned first = 0; first < ALL; first += THREADS)
      if (const unsigned k = first + thread_index(); k < ALL) {
        char* piece = share<Region>(k / QUADS % ROWS, rank) + k % QUADS * 16;
        const int other = (rank + 1 + k / (QUADS * ROWS)) % BLOCKS;
        mailbox_send(mailbox(barriers), piece, other, read<Quad>(piece));
      }
  }

  template <class... Regions>
  DEVICE void arrive() {
    if constexpr (CLUSTER || GRID) block_barrier();  // posted
    if constexpr (CLUSTER) {
      (send<Regions>(), ...);
      constexpr int BYTES = (BLOCKS - 1) * ROWS * (Regions::SHARE + ...);
      if (thread_index() == 0) mailbox_expect(mailbox(barriers), BYTES);
    }
    if constexpr (GRID) {
      if (thread_index() == 0) grid_signal(counter());
    }
    ++barriers;
  }

  // A fault must end in an error, not hang the GPU. A block that is preempted may come back much
  // later, and under another multiprocessor's clock, so no one poll counts for more than a little.
  template <class Test>
  DEVICE static void spin_until(Test done) {
    if (done()) return;
    unsigned before = cycles();
    for (long long waited = 0; !done();) {
      const unsigned now = cycles(), passed = now - before;
      before = now;
      if ((waited += passed < LONGEST_POLL ? passed : LONGEST_POLL) > PATIENCE) trap();
    }
  }

  DEVICE void wait() const {
    if constexpr (CLUSTER) {
      spin_until([&] { return mailbox_poll(mailbox(barriers - 1), (barriers - 1) / 2 % 2); });
    } else {
      if constexpr (GRID) {
        if (thread_index() == 0)
          spin_until([&] { return int(grid_poll(counter()) - barriers * BLOCKS) >= 0; });
      }
      block_barrier();  // met
    }
  }

  // A row's threads lie in PARTS warps, with SPAN of them in each.
  static constexpr int SPAN = LANES < 32 ? LANES : 32, PARTS = LANES / SPAN;

  DEVICE static float add_across(float total) {
    UNROLL for (int mask = SPAN / 2; mask; mask /= 2) total += shuffle_xor(total, mask);
    return total;
  }

  template <class Region, int WIDTH>
  DEVICE void post_sum(int slot, const Value<WIDTH>& value) const {
    float total = 0;
    EACH(WIDTH) if (holds(WIDTH, e)) total += value[e];
    total = add_across(total);
    float* parts = reinterpret_cast<float*>(share<Region>(team_row, rank));
    if (lane % SPAN == 0) parts[slot * PARTS + lane / SPAN] = total;
  }

  // Every thread adds in the same order, so the copies of a sum agree to the bit.
  template <class Region>
  DEVICE float read_sum(int slot) const {
    float total = 0;
    for (int k = lane % SPAN; k < BLOCKS * PARTS; k += SPAN)
      total += read<float>(share<Region>(team_row, k / PARTS) + (slot * PARTS + k % PARTS) * 4);
    return add_across(total);
  }
};
