// Work with no state: on every row of every step, or with ONE_STEP, between two products of a step.

KERNEL(call) {
  Cell cell(call);
  const unsigned batch = batch_of(call), records = ONE_STEP ? batch : batch * call.steps;
  cell.prepare();
  for (unsigned first = cell.index * ROWS; first < records; first += cell.count * ROWS) {
    const unsigned record = first + cell.team_row;
    if constexpr (ONE_STEP) {
      cell.run(at_turn(call, cell.pass, call.turn, record), in_turn(call, call.turn, record));
    } else {
      const int row = record % batch;
      cell.run(locate(call, record / batch, row, length_of(call, row)), Position{});
    }
    cell.swap_buffers();
  }
}
