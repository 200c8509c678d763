// Calls each function of the shim once. `probes.py` names the rows of the result, in this order.

struct Arguments {
  const unsigned* given;  // [6][THREADS]
  unsigned* found;        // [rows][BLOCKS * THREADS]
  unsigned* scratch;      // zeros: a counter, and from word 32 on a quad for each thread
};

template <class Type>
DEVICE void probe_mma(const unsigned* words, float (&sums)[4]) {
  for (int k = 0; k < 4; ++k) sums[k] = thread_index() + k;
  mma(Type{}, sums, words[0], words[THREADS], words[2 * THREADS], words[3 * THREADS],
      words[4 * THREADS], words[5 * THREADS]);
}

KERNEL(call) {
  const int thread = thread_index(), block = block_index(), me = block * THREADS + thread;
  const int other_thread = (thread + 37) % THREADS, other_block = (block + 1) % BLOCKS;
  const Quad mine{{4u * me, 4u * me + 1, 4u * me + 2, 4u * me + 3}};
  const float number = as_float(call.given[me]);
  Quad* shared = reinterpret_cast<Quad*>(shared_memory());
  int row = 0;
  const auto report = [&](unsigned bits) { call.found[row++ * BLOCKS * THREADS + me] = bits; };

  if constexpr (PROBE == 0) {
    report(thread + (block << 10) + (block_count() << 16) + (pass_index() << 24));
    shared[thread] = mine;
    block_barrier();
    report(shared[other_thread].word[1]);
    report(as_bits(shuffle_xor(me, 1) + 1024 * shuffle_xor(me, 16)));
    report(pinned(me) + *pinned(reinterpret_cast<char*>(call.scratch + me)));
    Half half;
    BFloat brain;
    round_into(half, number);
    round_into(brain, number);
    report(half.bits);
    report(brain.bits);
    report(as_bits(widen(half)));
    report(as_bits(round_to_tf32(number)));
    report(as_bits(sigmoid(number)));
  } else if constexpr (PROBE <= 3) {
    float sums[4];
    if constexpr (PROBE == 1) probe_mma<Half>(call.given + thread, sums);
    if constexpr (PROBE == 2) probe_mma<BFloat>(call.given + thread, sums);
    if constexpr (PROBE == 3) probe_mma<float>(call.given + thread, sums);
    for (float sum : sums) report(as_bits(sum));
  } else if constexpr (PROBE == 4) {
    Mailbox* box = reinterpret_cast<Mailbox*>(shared + THREADS);
    if (thread == 0) mailbox_open(box);
    for (int phase = 0; phase < 3; ++phase) {
      cluster_barrier();
      Quad letter = mine;
      letter.word[phase] += 1000;
      mailbox_send(box, reinterpret_cast<char*>(shared + other_thread), other_block, letter);
      if (thread == 0) mailbox_expect(box, THREADS * sizeof(Quad));
      for (const unsigned start = cycles(); !mailbox_poll(box, phase % 2);)
        if (cycles() - start > 1u << 31) trap();
      for (unsigned word : shared[thread].word) report(word);
    }
    cluster_barrier();
  } else {
    Quad* buffer = reinterpret_cast<Quad*>(call.scratch + 32);
    buffer[me] = mine;
    block_barrier();
    if (thread == 0) {
      grid_signal(call.scratch);
      for (const unsigned start = cycles(); grid_poll(call.scratch) < BLOCKS;)
        if (cycles() - start > 1u << 31) trap();
    }
    block_barrier();
    const Quad* theirs = buffer + other_block * THREADS + other_thread;
    const Quad seen = grid_load(theirs);
    for (unsigned word : seen.word) report(word);
    report(as_bits(grid_load(reinterpret_cast<const float*>(theirs) + 2)));
  }
}
