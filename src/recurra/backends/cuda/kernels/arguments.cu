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
struct Clock {
  const Arguments& call;
  const Pass& pass;
  const int direction = pass.descending ? -1 : 1;
  Position previous{}, now, next;
  int boundary, next_boundary = 0;
  unsigned first_after_next = 0;

  DEVICE Clock(const Arguments& call, const Pass& pass, int step, int row, int length)
      : call(call), pass(pass), now(locate(call, step, row, length)),
        next(locate(call, step + direction, row, length)),
        boundary(has_boundary(call, pass, now)) {}

  DEVICE void look_ahead() {
    next_boundary = has_boundary(call, pass, next);
    first_after_next = first_record(call, next.step + direction);
  }

  DEVICE void tick() {
    previous = now;
    now = next;
    next = locate(call, now.step + direction, now.row, now.length, first_after_next);
    boundary = next_boundary;
  }
};
