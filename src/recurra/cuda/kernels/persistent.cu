// The whole time loop. The states and the recurrent weights never leave the registers.
//
// `step` also asks for the next step's inputs, and writes the previous step's last results. It does
// both between arriving at its first meeting and waiting there: arriving waits for all earlier
// traffic with memory, which this way has had a whole step to finish.

KERNEL(call) {
  Cell cell(call);
  const Sweep& sweep = cell.sweep;
  cell.prepare();
  for (long long first = cell.index * ROWS; first < batch_of(call); first += cell.count * ROWS) {
    const int row = first + cell.team_row, length = length_of(call, row);
    int turns = 0;
    for (int k = 0; k < ROWS; ++k) {
      const int other = length_of(call, first + k);
      turns = other > turns ? other : turns;
    }
    const int direction = sweep.descending ? -1 : 1;
    Position previous{}, now = locate(call, sweep.descending ? turns - 1 : 0, row, length);
    bool boundary = has_boundary(call, sweep, now);
    cell.begin(row);
    cell.fetch(now);

    _Pragma("unroll 1")
    for (int turn = 0; turn < turns; ++turn) {
      const Position next = locate(call, now.step + direction, row, length);
      if (boundary && !sweep.descending) cell.restart();
      cell.step(previous, now, next);
      if (now.live) cell.advance();
      if (boundary && sweep.descending) cell.restart();
      cell.swap_boards();
      boundary = has_boundary(call, sweep, next);
      previous = now;
      now = next;
    }

    cell.store_late(previous);
    cell.end(row);
    if (row < batch_of(call) && !call.offsets)
      for (int step = length; step < call.steps; ++step) cell.clear(locate(call, step, row, length));
  }
}
