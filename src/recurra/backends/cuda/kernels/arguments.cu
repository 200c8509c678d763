// What a launch is given, and where a step of a row lies. `arguments.py` packs these structures.

#define UNROLL _Pragma("unroll")

// Rows of numbers: a per-step buffer, a state, scratch, or a weight.
struct Array {
  char* base;  // null: absent
  unsigned stride;  // bytes from one row to the next
  int keep;  // this and the rest: as in a schedule's Window
  float fill;
  short add, pad;
};

// One direction of the layer. A launch runs one or two, along y.
struct Pass {
  unsigned layer, index;
  int reverse, descending;
  Array arrays[ARRAYS];
};

struct Arguments {
  const long long* lengths;
  const long long* offsets;
  const unsigned* seed;
  const unsigned char* reset;
  char* buffers;  // zeroed memory, for the exchange buffers of a grid's teams
  int steps, batch;
  long long turn;  // stepwise: how many steps came before
  Pass passes[2];
};

struct Position {
  unsigned record;  // the row of a per-step array
  bool live;
  bool padding;  // past the row's end, in an array that has room for it
  int step, row, length;
};

DEVICE int batch_of(const Arguments& call) { return BATCH ? BATCH : call.batch; }

// The host never sees lengths that lie on the device, so here is where they are made safe.
DEVICE int length_of(const Arguments& call, int row) {
  if (row >= batch_of(call)) return 0;
  const long long length = call.lengths ? call.lengths[row] : call.steps;
  return length < 0 ? 0 : length > call.steps ? call.steps : int(length);
}

DEVICE unsigned first_record(const Arguments& call, int step) {
  const bool packed = call.offsets && 0 <= step && step < call.steps;
  return packed ? unsigned(call.offsets[step]) : unsigned(step) * batch_of(call);
}

DEVICE Position locate(const Arguments& call, int step, int row, int length, unsigned first) {
  const bool inside = row < batch_of(call) && 0 <= step && step < call.steps;
  const bool live = inside && step < length;
  return {first + row, live, inside && !live && !call.offsets, step, row, length};
}

DEVICE Position locate(const Arguments& call, int step, int row, int length) {
  return locate(call, step, row, length, first_record(call, step));
}

// In an array that holds only each row's last steps.
DEVICE Position kept(const Arguments& call, const Array& array, Position at) {
  if (!array.keep || (!at.live && at.step < array.keep)) return at;
  if (!at.live) return {};
  const int skipped = at.length > array.keep ? at.length - array.keep : 0;
  return locate(call, at.step - skipped, at.row, at.length);
}

// In an initial or final state.
DEVICE Position in_state(const Arguments& call, const Array& array, int row) {
  return {unsigned(row), array.base && row < batch_of(call)};
}

// In the stepwise algorithm's scratch, whose two halves serve even and odd turns.
DEVICE Position in_turn(const Arguments& call, int turn, int row) {
  return {unsigned((turn & 1) * batch_of(call) + row), row < batch_of(call)};
}

DEVICE Position at_turn(const Arguments& call, const Pass& pass, int turn, int row) {
  return locate(call, pass.descending ? call.steps - 1 - turn : turn, row, length_of(call, row));
}

// Not 0 if a reset lies between this step and the one before it in time.
DEVICE int has_boundary(const Arguments& call, const Pass& pass, const Position& at) {
  return call.reset && at.live && (at.step || !pass.reverse) ? call.reset[at.record] : 0;
}

// One row's position in a persistent loop. It prefetches offsets and resets a step ahead.
// What it needs of the arguments it keeps in registers, as a test of one range for each.
struct Clock {
  const Arguments& call;
  const int direction;
  const unsigned packed_steps;  // the row's length if there are offsets, or else 0
  const unsigned first_reset, reset_steps;  // the steps that may have a boundary
  Position previous{}, now, next;
  int boundary = 0;  // not 0: the states start anew after this step
  unsigned first_after_next = 0;

  DEVICE Clock(const Arguments& call, const Pass& pass, int step, int row, int length)
      : call(call), direction(pinned(pass.descending ? -1 : 1)),
        packed_steps(pinned(call.offsets ? length : 0)), first_reset(pinned(pass.reverse)),
        reset_steps(pinned(call.reset && length ? length - first_reset : 0)),
        now(locate(call, step, row, length)), next(locate(call, step + direction, row, length)) {}

  DEVICE void look_ahead() {
    const int later = direction > 0 ? next.step : now.step;
    const unsigned record = direction > 0 ? next.record : now.record, step = next.step + direction;
    boundary = 0;
    first_after_next = step * batch_of(call);
    if (packed_steps | reset_steps) {
      if (later - first_reset < reset_steps) boundary = call.reset[record];
      if (step < packed_steps) first_after_next = call.offsets[step];
    }
  }

  DEVICE void tick() {
    previous = now;
    now = next;
    next.step += direction;
    next.record = first_after_next + next.row;
    next.live = unsigned(next.step) < unsigned(next.length);
  }
};
