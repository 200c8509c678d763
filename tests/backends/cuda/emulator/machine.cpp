// A GPU's threads as fibers. Each runs until it must wait. Which goes next is drawn at random, with
// a taste for the same warp and the same block, so that some get as far ahead as they can.

#undef _FORTIFY_SOURCE  // it takes a jump between stacks for a fault
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <map>
#include <numeric>
#include <random>
#include <vector>

#include "machine.h"

Context context;

namespace {

constexpr size_t STACK_BYTES = 256 << 10, GUARD_BYTES = 4096;
constexpr char POISON = char(0xFF);  // a NaN of every type

struct Fiber;
struct Meeting {
  int arrived = 0, held = 0;
  std::vector<Fiber*> waiting;
};
struct Warp {
  std::vector<Fiber*> ready;
  Meeting meeting;
  Lane lanes[2][32];
};
struct Letter {
  char* to;
  char quad[16];
};
struct Mailbox {
  Meeting phase;  // `arrived` says whether the bytes have been announced
  int missing = 0;
  std::vector<Letter> on_the_way;
};
struct Block {
  std::vector<char> shared;
  std::deque<Warp> warps;
  Meeting meeting;
  std::map<long, Mailbox> mailboxes;  // by place in shared memory
  int first_of_cluster, running;
  Meeting cluster;  // used in a cluster's first block
};
// Fibers outlive launches, since making one costs system calls.
struct Fiber {
  jmp_buf place;
  Context context;
  Block* block;
  Warp* warp;
  int index;
  bool fresh = true;
};

struct Launch {
  void (*entry)(const void*);
  const void* arguments;
  int grid_x, grid_y, threads, shared_bytes, cluster, cooperative;
  unsigned seed;
};

Launch launch;
std::deque<Fiber> fibers;
std::vector<char*> stacks;
std::deque<Block> blocks;
std::minstd_rand draw;
jmp_buf scheduler;
Fiber* current;
const char* failure;
bool paused;
long long idle_polls;  // since a thread last did anything else
long long now;

void suspend() {
  if (!_setjmp(current->place)) _longjmp(scheduler, 1);
}

void fiber_main() {
  for (;;) {
    launch.entry(launch.arguments);
    --current->block->running;
    suspend();
  }
}

__attribute__((noinline)) void start(size_t index) {
  while (stacks.size() <= index)
    stacks.push_back(static_cast<char*>(mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE,
                                             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)));
  static ucontext_t begin;
  getcontext(&begin);
  // Stacks that ended at the same offset of a page would fight over a few cache sets.
  begin.uc_stack.ss_sp = stacks[index];
  begin.uc_stack.ss_size = STACK_BYTES - index % 61 * 64;
  makecontext(&begin, fiber_main, 0);
  setcontext(&begin);
}

__attribute__((noinline)) void resume(Fiber* fiber) {
  current = fiber;
  context = fiber->context;
  if (_setjmp(scheduler)) return;
  if (!fiber->fresh) _longjmp(fiber->place, 1);
  fiber->fresh = false;
  start(fiber->index);
}

void arrive(Meeting& meeting, int size) {
  if (++meeting.arrived < size) return;
  meeting.arrived = 0;
  ++meeting.held;
  for (Fiber* fiber : meeting.waiting) fiber->warp->ready.push_back(fiber);
  meeting.waiting.clear();
}

void wait(Meeting& meeting, int held) {
  (meeting.held < held ? meeting.waiting : current->warp->ready).push_back(current);
  suspend();
}

void meet(Meeting& meeting, int size) {
  const int held = meeting.held + 1;
  arrive(meeting, size);
  wait(meeting, held);
}

template <class Items, class Test>
typename Items::value_type* any(Items& items, Test test) {
  const size_t first = draw();
  for (size_t k = 0; k < items.size(); ++k)
    if (auto& item = items[(first + k) % items.size()]; test(item)) return &item;
  return nullptr;
}

void schedule() {
  const auto has_ready = [](Warp& warp) { return !warp.ready.empty(); };
  const auto can_run = [&](Block& block) { return any(block.warps, has_ready); };
  const unsigned loyalty = 1u << draw() % 12;
  for (Block* block = nullptr; !failure;) {
    if (!block || paused || draw() % loyalty == 0 || !can_run(*block)) block = any(blocks, can_run);
    if (!block) break;
    Warp* warp = any(block->warps, has_ready);
    for (paused = false; has_ready(*warp) && !paused && !failure && draw() % (32 * loyalty);) {
      std::swap(warp->ready[draw() % warp->ready.size()], warp->ready.back());
      Fiber* fiber = warp->ready.back();
      warp->ready.pop_back();
      resume(fiber);
      idle_polls = paused ? idle_polls + 1 : 0;
    }
    if (idle_polls > 20000) now += 1 << 24;  // time passes only when all threads spin
    if (idle_polls > 200000) failure = "a spin never ends";
  }
}

// Runs the blocks that are on the GPU together: one cluster, or all of a cooperative grid.
void run_together(int first, int count) {
  blocks.clear();
  if (fibers.size() < size_t(count) * launch.threads) fibers.resize(count * launch.threads);
  for (int b = 0; b < count; ++b) {
    Block& block = blocks.emplace_back();
    block.shared.assign(launch.shared_bytes + 2 * GUARD_BYTES, POISON);
    block.warps.resize(launch.threads / 32);
    block.first_of_cluster = b - b % launch.cluster;
    block.running = launch.threads;
    for (int t = 0; t < launch.threads; ++t) {
      Fiber& fiber = fibers[b * launch.threads + t];
      fiber.index = b * launch.threads + t;
      fiber.context = {t, (first + b) % launch.grid_x, launch.grid_x, (first + b) / launch.grid_x,
                       block.shared.data() + GUARD_BYTES};
      fiber.block = &block;
      fiber.warp = &block.warps[t / 32];
      fiber.warp->ready.push_back(&fiber);
    }
  }
  schedule();
  const auto intact = [](char* guard) {
    return std::count(guard, guard + GUARD_BYTES, POISON) == GUARD_BYTES;
  };
  for (Block& block : blocks) {
    if (!failure && block.running) failure = "deadlock";
    if (!intact(block.shared.data()) || !intact(&*(block.shared.end() - GUARD_BYTES)))
      failure = "a write outside shared memory";
  }
}

Mailbox& mailbox_of(Block& block, void* box) {
  const auto found = block.mailboxes.find(static_cast<char*>(box) - context.shared);
  if (found == block.mailboxes.end()) machine_fail("a mailbox that is not open");
  return found->second;
}

void settle(Mailbox& box) {
  if (box.phase.arrived && !box.missing) arrive(box.phase, 2);
}

void deliver(Mailbox& box) {
  for (const Letter& letter : box.on_the_way) {
    memcpy(letter.to, letter.quad, 16);
    box.missing -= 16;
    settle(box);
  }
  box.on_the_way.clear();
}

}  // namespace

void machine_fail(const char* why) {
  failure = why;
  suspend();
}

void machine_block_barrier() { meet(current->block->meeting, launch.threads); }

void machine_cluster_barrier() {
  meet(blocks[current->block->first_of_cluster].cluster, launch.threads * launch.cluster);
}

long long machine_cycles() { return now; }

void machine_pause() {
  paused = true;
  current->warp->ready.push_back(current);
  suspend();
}

void machine_open(void* box) {
  current->block->mailboxes.try_emplace(static_cast<char*>(box) - context.shared);
}

void machine_expect(void* place, int bytes) {
  Mailbox& box = mailbox_of(*current->block, place);
  if (box.phase.arrived++) machine_fail("a mailbox was told twice what to expect");
  box.missing += bytes;
  settle(box);
}

// In one launch of two, nothing arrives until it is waited for.
void machine_send(void* place, char* to, int rank, const void* quad) {
  const long offset = to - context.shared;
  if (rank < 0 || rank >= launch.cluster) machine_fail("no such block in the cluster");
  if (offset < 0 || offset >= launch.shared_bytes) machine_fail("a write outside shared memory");
  Block& other = blocks[current->block->first_of_cluster + rank];
  if (!other.running) machine_fail("a write to a block that has ended");
  Mailbox& box = mailbox_of(other, place);
  box.on_the_way.push_back({other.shared.data() + GUARD_BYTES + offset});
  memcpy(box.on_the_way.back().quad, quad, 16);
  if (launch.seed % 2 || !box.phase.waiting.empty()) deliver(box);
}

void machine_receive(void* place, int parity) {
  Mailbox& box = mailbox_of(*current->block, place);
  deliver(box);
  while (box.phase.held % 2 == parity) wait(box.phase, box.phase.held + 1);
}

const Lane* machine_warp_exchange(Lane mine) {
  Lane* lanes = current->warp->lanes[current->warp->meeting.held % 2];
  lanes[context.thread % 32] = mine;
  meet(current->warp->meeting, 32);
  return lanes;
}

// Gives null, or what went wrong.
extern "C" const char* machine_launch(const Launch* given) {
  launch = *given;
  draw.seed(launch.seed);
  failure = nullptr;
  idle_polls = 0;
  const int total = launch.grid_x * launch.grid_y;
  const int together = launch.cooperative ? total : launch.cluster;
  std::vector<int> order(total / together);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), draw);
  for (int k : order)
    if (!failure) run_together(k * together, together);
  if (failure) fibers.clear();  // they are stuck in the middle of the kernel
  return failure;
}
