// The turn from one step to the next: all that follows a step's last product, and all that precedes
// the next step's first. The first launch only begins, and the last only ends.

KERNEL(call) {
  Cell cell(call);
  const Sweep& sweep = cell.sweep;
  const int turn = call.turn;
  cell.prepare();
  for (int first = cell.index * ROWS; first < batch_of(call); first += cell.count * ROWS) {
    const int row = first + cell.team_row;
    if (turn == 0) {
      cell.begin(row);
    } else {
      const Position done = at_turn(call, sweep, turn - 1, row);
      cell.tail(done, in_turn(call, turn - 1, row));
      if (done.live) cell.advance();
      if (sweep.descending && has_boundary(call, sweep, done)) cell.restart();
    }
    if (turn == call.steps) {
      cell.end(row);
    } else {
      const Position now = at_turn(call, sweep, turn, row);
      if (!sweep.descending && has_boundary(call, sweep, now)) cell.restart();
      cell.head(now, in_turn(call, turn, row));
    }
    cell.swap_boards();
  }
}
