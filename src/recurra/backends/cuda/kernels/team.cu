// Products and sums need whole rows, which the team puts together on a board: each thread posts its
// units, all meet, and all read. An exchange is
//
//   post ...;  arrive<Notices...>();  (unrelated work)  wait();  read ...
//
// There are two boards, used in turn. A block that posts for the next step but one has met every
// other since they read this step's board, so one meeting for each exchange is enough.
//
// A `Notice` is one region of the board: from OFFSET, rows of STRIDE bytes, in which each block has
// SHARE bytes. What nobody posts stays zero.

// Ahead of the boards lie a grid's counter, with a cache line to itself, or a cluster's mailboxes.
constexpr int HEADER_BYTES = 128;
constexpr long long PATIENCE = 1LL << 35;  // cycles: about twenty seconds

struct Team : Thread {
  const int index = block_index() / BLOCKS, count = block_count() / BLOCKS;
  char* boards;
  int board_offset = 0;
  unsigned meetings = 0;  // those that this block has arrived at

  DEVICE Team(const Arguments& call) : Thread(call) {
    if constexpr (GRID) {
      const long long bytes = HEADER_BYTES + 2 * BOARD_BYTES;
      boards = call.boards + (sweep_index() * count + index) * bytes + HEADER_BYTES;
    } else if constexpr (BOARD_BYTES > 0) {
      boards = shared_memory() + HEADER_BYTES;
      for (int at = thread_index() * 16; at < 2 * BOARD_BYTES; at += THREADS * 16)
        *reinterpret_cast<Quad*>(boards + at) = Quad{};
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

  DEVICE void swap_boards() { board_offset = BOARD_BYTES - board_offset; }
  DEVICE unsigned* counter() const { return reinterpret_cast<unsigned*>(boards - HEADER_BYTES); }
  // Two take turns, since a block can send for the next meeting before this one has ended here.
  DEVICE Mailbox* mailbox(unsigned meeting) const {
    return reinterpret_cast<Mailbox*>(boards - HEADER_BYTES) + meeting % 2;
  }

  template <class Notice>
  DEVICE char* share(int row, int block) const {
    return boards + board_offset + Notice::OFFSET + row * Notice::STRIDE + block * Notice::SHARE;
  }

  template <class Number>
  DEVICE Number read(const char* from) const {
    const Number* number = reinterpret_cast<const Number*>(from);
    if constexpr (GRID) return grid_load(number);
    else return *number;
  }

  // In a cluster each block has its own boards, and sends its share to the others.
  template <class Notice>
  DEVICE void send() const {
    constexpr unsigned QUADS = Notice::SHARE / 16, ALL = (BLOCKS - 1) * ROWS * QUADS;
    _Pragma("unroll 4")
    for (unsigned first = 0; first < ALL; first += THREADS)
      if (const unsigned k = first + thread_index(); k < ALL) {
        char* piece = share<Notice>(k / QUADS % ROWS, rank) + k % QUADS * 16;
        const int other = (rank + 1 + k / (QUADS * ROWS)) % BLOCKS;
        mailbox_send(mailbox(meetings), piece, other, read<Quad>(piece));
      }
  }

  template <class... Notices>
  DEVICE void arrive() {
    if constexpr (CLUSTER || GRID) block_barrier();  // posted
    if constexpr (CLUSTER) {
      (send<Notices>(), ...);
      constexpr int BYTES = (BLOCKS - 1) * ROWS * (Notices::SHARE + ...);
      if (thread_index() == 0) mailbox_expect(mailbox(meetings), BYTES);
    }
    if constexpr (GRID) {
      if (thread_index() == 0) grid_signal(counter());
    }
    ++meetings;
  }

  // A fault must end in an error, not hang the GPU.
  template <class Test>
  DEVICE static void spin_until(Test done) {
    if (done()) return;
    for (const long long start = cycles(); !done();)
      if (cycles() - start > PATIENCE) trap();
  }

  DEVICE void wait() const {
    if constexpr (CLUSTER) {
      spin_until([&] { return mailbox_poll(mailbox(meetings - 1), (meetings - 1) / 2 % 2); });
    } else {
      if constexpr (GRID) {
        if (thread_index() == 0)
          spin_until([&] { return int(grid_poll(counter()) - meetings * BLOCKS) >= 0; });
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

  template <class Notice, int WIDTH>
  DEVICE void post_sum(int slot, const Value<WIDTH>& value) const {
    float total = 0;
    EACH(WIDTH) if (holds(WIDTH, e)) total += value[e];
    total = add_across(total);
    float* parts = reinterpret_cast<float*>(share<Notice>(team_row, rank));
    if (lane % SPAN == 0) parts[slot * PARTS + lane / SPAN] = total;
  }

  // Every thread adds in the same order, so the copies of a sum agree to the bit.
  template <class Notice>
  DEVICE float read_sum(int slot) const {
    float total = 0;
    for (int k = lane % SPAN; k < BLOCKS * PARTS; k += SPAN)
      total += read<float>(share<Notice>(team_row, k / PARTS) + (slot * PARTS + k % PARTS) * 4);
    return add_across(total);
  }
};
