// A team of BLOCKS blocks works on ROWS rows. Each block has a run of the units of every value.
// In a block, LANES threads share a row, each with every LANES-th unit of the run in registers.
// So values of one width line up, and every thread of a row has its own copy of a value of width 1.

constexpr int LANES = THREADS / ROWS;
constexpr int GRANULE = sizeof(Quad) / sizeof(Data);

CONSTEXPR int ceiling(int size, int part) { return (size + part - 1) / part; }
CONSTEXPR int run_of(int width) { return ceiling(ceiling(width, BLOCKS), GRANULE) * GRANULE; }
CONSTEXPR int held_of(int width) { return width == 1 ? 1 : ceiling(run_of(width), LANES); }

#define EACH(width) _Pragma("unroll 32") for (int e = 0; e < held_of(width); ++e)

template <int WIDTH, class Number = float>
struct Value {
  Number held[held_of(WIDTH)] = {};
  DEVICE Number& operator[](int e) { return held[e]; }
  DEVICE Number operator[](int e) const { return held[e]; }
};

DEVICE float widen(float value) { return value; }
DEVICE float widen(BFloat number) { return as_float(unsigned(number.bits) << 16); }
DEVICE void round_into(float& to, float value) { to = value; }

// Unlike fminf and fmaxf, these do not drop a NaN.
DEVICE float minimum(float a, float b) { return a < b || a != a ? a : b; }
DEVICE float maximum(float a, float b) { return a > b || a != a ? a : b; }

// A thread's first unit in each row of an array, kept in registers for a persistent loop.
template <class Number>
struct Column {
  char* first;
  unsigned stride;

  DEVICE void point(const Array& rows, int unit) {
    first = pinned(rows.base + unit * sizeof(Number));
    stride = pinned(rows.stride);
  }

  DEVICE Number& operator()(int column, const Position& at, int e) const {
    return reinterpret_cast<Number*>(first + 1ULL * at.record * stride)[column + e * LANES];
  }
};

struct Thread {
  const Arguments& call;
  const Pass& pass;
  const int rank = block_index() % BLOCKS;  // of this block in its team
  const int team_row = thread_index() / LANES;
  const int lane = thread_index() % LANES;

  DEVICE Thread(const Arguments& call) : call(call), pass(call.passes[pass_index()]) {}

  DEVICE int in_run(int width, int e) const { return width == 1 ? 0 : lane + e * LANES; }
  DEVICE int unit(int width, int e) const {
    return width == 1 ? 0 : rank * run_of(width) + in_run(width, e);
  }
  DEVICE bool holds(int width, int e) const {
    const bool full = width == BLOCKS * LANES * held_of(width) && width == BLOCKS * run_of(width);
    return full || (in_run(width, e) < run_of(width) && unit(width, e) < width);
  }
  DEVICE bool owns(int width, int e) const { return width == 1 ? !rank && !lane : holds(width, e); }

  template <class Number>
  DEVICE Number& entry(int array, int column, const Position& at, unsigned unit) const {
    const Array& rows = pass.arrays[array];
    char* row = rows.base + 1ULL * at.record * rows.stride;
    return (reinterpret_cast<Number*>(row) + unit)[column];
  }

  template <class Number>
  DEVICE void pad(int array, int column, const Position& at, unsigned unit) const {
    const Array& rows = pass.arrays[array];
    if (at.padding && rows.pad) round_into(entry<Number>(array, column, at, unit), rows.fill);
  }

  // Writes a number or the fill, with all of a window's options.
  DEVICE void deliver(int array, int column, const Position& at, unsigned unit, float value) const {
    const Position there = kept(call, pass.arrays[array], at);
    if (!there.live) return pad<Data>(array, column, there, unit);
    Data& to = entry<Data>(array, column, there, unit);
    round_into(to, pass.arrays[array].add ? value + widen(to) : value);
  }

  template <int WIDTH>
  DEVICE void load(Value<WIDTH>& value, int array, int column, const Position& at) const {
    EACH(WIDTH) if (at.live && holds(WIDTH, e))
      value[e] = widen(entry<Data>(array, column, at, unit(WIDTH, e)));
  }

  // An absent state leaves the value as it is.
  template <int WIDTH>
  DEVICE void load_state(Value<WIDTH>& value, int array, int column, int row) const {
    load(value, array, column, in_state(call, pass.arrays[array], row));
  }

  template <int WIDTH>
  DEVICE void store_state(const Value<WIDTH>& value, int array, int column, int row) const {
    const Position at = in_state(call, pass.arrays[array], row);
    EACH(WIDTH) if (at.live && owns(WIDTH, e))
      round_into(entry<Data>(array, column, at, unit(WIDTH, e)), value[e]);
  }
};
