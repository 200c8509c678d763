// A product inside the time loop, with its matrix in registers for the whole launch.
//
// It gives RESULTS values of one WIDTH from OPERANDS values of one DEPTH. A block has the matrix
// rows of its own units, all results stacked, in tiles of 16; the batch is on the 8-wide side. The
// columns follow the exchange buffer (by block, operand, then unit), in slabs of 64 bytes. Warps
// divide the slabs into SLICES and the tiles among the rest, and add up in shared memory.
//
// Of a slab, lane 4 * g + q has quad q of matrix rows g and g + 8, and reads quad q of batch row g.
// `mma` expects other columns there, but both sides are out of order alike, so the sum is the same.

template <class Shape>
struct Product : Shape {
  using Shape::RESULTS, Shape::WIDTH, Shape::OPERANDS, Shape::DEPTH, Shape::TRANSPOSED;
  using Shape::SLICES, Shape::TILES, Shape::SLABS;
  static constexpr int UNITS = WIDTH == 1 ? 1 : run_of(WIDTH), RUN = run_of(DEPTH);
  // Four more floats keep the lanes that write partial sums on different banks.
  static constexpr int PITCH = THREADS / 32 / SLICES * TILES * 16 + 4;
  static_assert(Shape::SHARE == OPERANDS * RUN * sizeof(Data) && RESULTS * UNITS < PITCH);
  static_assert(Shape::PARTIALS + SLICES * ROWS * PITCH * 4 <= SHARED_BYTES);

  static constexpr int QUADS = TILES * 2 * SLABS;
  Quad matrix[QUADS] = {};  // by tile, then upper or lower eight rows, then slab
  const int g = thread_index() % 32 / 4, q = thread_index() % 4;
  const int slice = thread_index() / 32 % SLICES;
  const int first_row = thread_index() / 32 / SLICES * TILES * 16 + g;

  DEVICE static Data operand_of(float value) {
    Data number;
    round_into(number, TF32 ? round_to_tf32(value) : value);
    return number;
  }

  DEVICE static unsigned bits_of(float number) { return as_bits(number); }
  template <class Short>
  DEVICE static unsigned bits_of(Short number) { return number.bits; }

  // The first `count` of GRANULE numbers that lie `step` bytes apart, and zeros after them.
  // The first is read in any case, so that no read waits behind a branch.
  DEVICE static Quad gather(const char* from, unsigned step, int count) {
    constexpr bool WHOLE = DEPTH % GRANULE == 0;  // all are there, or none
    Quad quad{};
    if (!TRANSPOSED && WHOLE && reinterpret_cast<unsigned long long>(from) % 16 == 0) {
      if (count > 0) quad = *reinterpret_cast<const Quad*>(from);
    } else {
      UNROLL for (int k = 0; k < GRANULE; ++k) {
        const unsigned index = WHOLE || k < count ? k : 0;
        const unsigned bits = bits_of(*reinterpret_cast<const Data*>(from + 1ULL * index * step));
        quad.word[k * 4 / GRANULE] |= (WHOLE || k < count ? bits : 0) << (k * sizeof(Data) % 4 * 8);
      }
      UNROLL for (int k = 0; k < 4; ++k) quad.word[k] &= count > 0 ? ~0u : 0;
    }
    if constexpr (TF32) {
      UNROLL for (int k = 0; k < 4; ++k)
        quad.word[k] = as_bits(round_to_tf32(as_float(quad.word[k])));
    }
    return quad;
  }

  // The matrix of result r and operand o is the array `first_array + r * OPERANDS + o`.
  DEVICE Quad read_matrix(const Team& team, int first_array, unsigned index) const {
    const unsigned row = first_row + index / SLABS * 8, result = row / UNITS;
    const unsigned column = ((slice * SLABS + index % SLABS) * 4 + q) * GRANULE;
    const int unit = WIDTH == 1 ? 0 : team.rank * UNITS + row % UNITS;
    const int start = column / (RUN * OPERANDS) * RUN + column % RUN;
    const bool exists = result < RESULTS && unit < WIDTH && start < DEPTH;
    const int array = first_array + (exists ? result * OPERANDS + column / RUN % OPERANDS : 0);
    const Array& block = team.pass.arrays[array];
    const unsigned down = exists ? (TRANSPOSED ? start : unit) : 0;
    const unsigned across = exists ? (TRANSPOSED ? unit : start) : 0;
    const char* from = block.base + 1ULL * down * block.stride + across * sizeof(Data);
    return gather(from, TRANSPOSED ? block.stride : sizeof(Data), exists ? DEPTH - start : 0);
  }

  // Unrolled, the assembler would start every read at once and run out of registers. Registers
  // cannot be indexed, so each new batch of quads pushes the others along.
  DEVICE void prepare(const Team& team, int first_array) {
    constexpr int AT_ONCE = QUADS % 4 ? 2 : 4;
    _Pragma("unroll 1")
    for (int first = 0; first < QUADS; first += AT_ONCE) {
      UNROLL for (int k = 0; k < QUADS - AT_ONCE; ++k) matrix[k] = matrix[k + AT_ONCE];
      UNROLL for (int k = 0; k < AT_ONCE; ++k)
        matrix[QUADS - AT_ONCE + k] = read_matrix(team, first_array, first + k);
    }
    // An `mma` wants its words side by side, and not as they were read: no step should move them.
    if constexpr (TF32 || sizeof(Data) == 2) {
      UNROLL for (int k = 0; k < QUADS * 4; ++k)
        matrix[k / 4].word[k % 4] = pinned(matrix[k / 4].word[k % 4]);
    }
  }

  DEVICE void post(const Team& team, int operand, const Value<DEPTH>& value) const {
    Data* run = reinterpret_cast<Data*>(team.share<Shape>(team.team_row, team.rank));
    run += operand * RUN;
    EACH(DEPTH) if (team.owns(DEPTH, e)) run[team.in_run(DEPTH, e)] = operand_of(value[e]);
  }

  DEVICE static float* partials(int slice, int row) {
    float* all = reinterpret_cast<float*>(shared_memory() + Shape::PARTIALS);
    return all + (slice * ROWS + row) * PITCH;
  }

  DEVICE Quad operand_quad(const Team& team, int row, int slab) const {
    const char* first = team.share<Shape>(row, 0) + (slice * SLABS * 4 + q) * 16;
    return team.read<Quad>(first + slab * 64);
  }

  DEVICE void multiply_on_tensor_cores(const Team& team, int first) const {
    constexpr int CHAINS = TILES < 4 ? 2 : 1;  // an mma waits for the one that it adds to
    float sums[TILES][CHAINS][4] = {};
    UNROLL for (int slab = 0; slab < SLABS; ++slab) {
      const Quad b = operand_quad(team, first + g % ROWS, slab);
      UNROLL for (int k = 0; k < 4; k += 2)
        UNROLL for (int tile = 0; tile < TILES; ++tile) {
          const Quad &upper = matrix[tile * 2 * SLABS + slab], &lower = (&upper)[SLABS];
          mma(Data{}, sums[tile][k / 2 % CHAINS], upper.word[k], lower.word[k], upper.word[k + 1],
              lower.word[k + 1], b.word[k], b.word[k + 1]);
        }
    }
    UNROLL for (int tile = 0; tile < TILES; ++tile)
      UNROLL for (int k = 0; k < 4; ++k)
        if (const int row = 2 * q + k % 2; row < ROWS)
          partials(slice, first + row)[first_row + tile * 16 + k / 2 * 8] =
              CHAINS == 1 ? sums[tile][0][k] : sums[tile][0][k] + sums[tile][CHAINS - 1][k];
  }

  DEVICE void multiply_in_float32(const Team& team, int row) const {
    float sums[TILES * 2] = {};
    UNROLL for (int slab = 0; slab < SLABS; ++slab) {
      const Quad b = operand_quad(team, row, slab);
      UNROLL for (int k = 0; k < 4; ++k)
        UNROLL for (int eighth = 0; eighth < TILES * 2; ++eighth)
          sums[eighth] += as_float(matrix[eighth * SLABS + slab].word[k]) * as_float(b.word[k]);
    }
    UNROLL for (int eighth = 0; eighth < TILES * 2; ++eighth) {
      const float pair = sums[eighth] + shuffle_xor(sums[eighth], 1);
      const float total = pair + shuffle_xor(pair, 2);
      if (q == 0) partials(slice, row)[first_row + eighth * 8] = total;
    }
  }

  DEVICE void multiply(const Team& team) const {
    if constexpr (TF32 || sizeof(Data) == 2) {
      _Pragma("unroll 1")
      for (int row = 0; row < ROWS; row += 8) multiply_on_tensor_cores(team, row);
    } else {
      _Pragma("unroll 1")
      for (int row = 0; row < ROWS; ++row) multiply_in_float32(team, row);
    }
  }

  // A block barrier must lie between `multiply` and this.
  DEVICE void collect(const Team& team, int result, Value<WIDTH>& value) const {
    EACH(WIDTH) {
      const int row = result * UNITS + (team.holds(WIDTH, e) ? team.in_run(WIDTH, e) : 0);
      value[e] = partials(0, team.team_row)[row];
      UNROLL for (int k = 1; k < SLICES; ++k) value[e] += partials(k, team.team_row)[row];
    }
  }
};
