// The turn from one step to the next: all that follows a step's last product, and all that precedes
// the next step's first. The first launch only begins, and the last only ends.

KERNEL(call) {
  Cell cell(call);
  const Pass& pass = cell.pass;
  const int turn = call.turn;
  cell.prepare();
  for (int first = cell.index * ROWS; first < batch_of(call); first += cell.count * ROWS) {
    const int row = first + cell.team_row;
    if (turn == 0) {
      cell.begin(row);
    } else {
      const Position done = at_turn(call, pass, turn - 1, row);
      cell.tail(done, in_turn(call, turn - 1, row));
      if (done.live) cell.advance();
      if (pass.descending && has_boundary(call, pass, done)) cell.restart();
    }
    if (turn == call.steps) {
      cell.end(row);
    } else {
      const Position now = at_turn(call, pass, turn, row);
      if (!pass.descending && has_boundary(call, pass, now)) cell.restart();
      cell.head(now, in_turn(call, turn, row));
    }
    cell.swap_buffers();
  }
}
