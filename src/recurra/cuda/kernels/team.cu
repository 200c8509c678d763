// Products and sums need whole rows, which the team puts together on a board: each thread posts its
// units, all meet, and all read. An exchange is
//
//   post ...;  prepare_spread();  spread ...;  arrive();  (unrelated work)  wait();  read ...
//
// There are two boards, used in turn. A block that posts for the next step but one has met every
// other since they read this step's board, so one meeting for each exchange is enough.
//
// A `Notice` is one region of the board: from OFFSET, rows of STRIDE bytes, in which each block has
// SHARE bytes. What nobody posts stays zero.

constexpr int COUNTER_BYTES = 128;        // a grid's counter has a cache line to itself
constexpr unsigned MOST_POLLS = 1u << 25;  // about ten seconds

struct Team : Thread {
  const int index = block_index() / BLOCKS, count = block_count() / BLOCKS;
  char* boards;
  int board_offset = 0;
  unsigned arrivals = 0;  // what a grid's counter shows once everyone is at the latest meeting

  DEVICE Team(const Arguments& call) : Thread(call) {
    if constexpr (GRID) {
      const long long bytes = COUNTER_BYTES + 2 * BOARD_BYTES;
      boards = call.boards + (sweep_index() * count + index) * bytes + COUNTER_BYTES;
    } else if constexpr (BOARD_BYTES > 0) {
      boards = shared_memory();
      for (int at = thread_index() * 16; at < 2 * BOARD_BYTES; at += THREADS * 16)
        *reinterpret_cast<Quad*>(boards + at) = Quad{};
      arrive();
      wait();
    }
  }

  DEVICE void swap_boards() { board_offset = BOARD_BYTES - board_offset; }
  DEVICE unsigned* counter() const { return reinterpret_cast<unsigned*>(boards - COUNTER_BYTES); }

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

  DEVICE void prepare_spread() const {
    if constexpr (CLUSTER) block_barrier();  // posted
  }

  // In a cluster each block has its own boards, and sends its share to the others in large pieces.
  template <class Notice>
  DEVICE void spread() const {
    if constexpr (CLUSTER) {
      constexpr int QUADS = Notice::SHARE / 16;
      _Pragma("unroll 2")
      for (unsigned k = thread_index(); k < (BLOCKS - 1) * ROWS * QUADS; k += THREADS) {
        char* piece = share<Notice>(k / QUADS % ROWS, rank) + k % QUADS * 16;
        cluster_store(piece, (rank + 1 + k / (QUADS * ROWS)) % BLOCKS, read<Quad>(piece));
      }
    }
  }

  DEVICE void arrive() {
    if constexpr (CLUSTER) cluster_arrive();
    if constexpr (GRID) {
      block_barrier();  // arrived
      if (thread_index() == 0) grid_signal(counter());
      arrivals += BLOCKS;
    }
  }

  DEVICE void wait() const {
    if constexpr (GRID) {
      if (thread_index() == 0)
        for (unsigned polls = 0; int(grid_poll(counter()) - arrivals) < 0;)
          if (++polls == MOST_POLLS) trap();
    }
    if constexpr (CLUSTER) cluster_wait();
    else block_barrier();  // met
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
