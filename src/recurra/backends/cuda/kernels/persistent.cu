// The whole time loop. The states and the recurrent weights never leave the registers.
//
// `step` also asks for the next step's inputs, and writes the previous step's last results. It does
// both between arriving at its first barrier and waiting there, when it has nothing else to do. A
// grid's arrival waits for all earlier traffic with memory, which so has a whole step to finish.

KERNEL(call) {
  Cell cell(call);
  const Pass& pass = cell.pass;
  cell.prepare();
  for (int first = cell.index * ROWS; first < batch_of(call); first += cell.count * ROWS) {
    const int row = first + cell.team_row, length = length_of(call, row);
    int turns = 0;
    for (int k = 0; k < ROWS; ++k) {
      const int other = length_of(call, first + k);
      turns = other > turns ? other : turns;
    }
    Clock clock(call, pass, pass.descending ? turns - 1 : 0, row, length);
    cell.begin(row);
    if (!pass.descending && has_boundary(call, pass, clock.now)) cell.restart();
    cell.fetch(clock.now);

    _Pragma("unroll 1")
    for (int turn = 0; turn < turns; ++turn) {
      cell.step(clock, clock.now);
      if (clock.now.live) cell.advance();
      if (clock.boundary) cell.restart();
      cell.swap_buffers();
      clock.tick();
    }

    cell.store_late(clock.previous);
    cell.end(row);
    if (row < batch_of(call) && !call.offsets) {
      _Pragma("unroll 1")
      for (int step = length; step < call.steps; ++step)
        cell.clear(locate(call, step, row, length));
    }
  }
  cell.leave();
}
