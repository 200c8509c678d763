
const Numbers = NET.bytes === 8 ? Float64Array : Float32Array;

export const inputSize = NET.inputs[0].width;
export const outputSize = NET.outputSize;

/** One row of the net, with its state. Each has a memory, and a copy of the weights, of its own. */
export class Stream {
  // After the stack come the state, and then one call's arrays.
  #memory = new WebAssembly.Memory({ initial: NET.pages + 2 });
  #state = STACK_TOP;
  #functions;
  #call;

  /** `module` is what `compile` gave. It can be posted to a worker or an audio worklet. */
  constructor(module) {
    this.#functions = instantiate(module, this.#memory, "reset");
    this.#lay(1);
    this.reset();
  }

  /** Gives the state its initial values. */
  reset() {
    this.#functions[`${NET.name}_reset`](this.#state);
  }

  /** A copy of the state: an array for each of its members. Assign one to go back to it. */
  get state() {
    const all = this.#call.state;
    return Object.fromEntries(NET.states.map(({ name, start, stop }) => [name, all.slice(start, stop)]));
  }

  set state(members) {
    for (const { name, start, stop } of NET.states) check(name, members?.[name], stop - start);
    for (const { name, start } of NET.states) this.#call.state.set(members[name], start);
  }

  /**
   * Goes on from the state through the steps of `x`, a flat array [steps][inputSize], and gives
   * [steps][outputSize]. `inputs` holds the cell's further inputs by name. With an array `out` for
   * the result, and as many steps as the last call had, nothing is allocated.
   */
  run(x, { inputs, out } = {}) {
    const steps = x?.length / inputSize;
    if (!Number.isInteger(steps)) {
      throw new RangeError(`x has ${x?.length} numbers; expected a multiple of ${inputSize}`);
    }
    if (steps !== this.#call.steps) this.#lay(steps);
    const { arrays, y, addresses } = this.#call;
    arrays[0].set(x);
    for (let k = 1; k < arrays.length; k++) {
      const name = NET.inputs[k].name;
      arrays[k].set(check(name, inputs?.[name], arrays[k].length));
    }
    out = check("out", out ?? new Numbers(y.length), y.length);
    if (this.#call.sequence(...addresses)) throw new RangeError("a look-up's index is outside its table");
    out.set(y);
    return out;
  }

  /** Lays out the memory for a call of so many steps. */
  #lay(steps) {
    const kept = Math.min(steps, NET.outputLength ?? steps);
    const lengths = [NET.states.at(-1)?.stop ?? 0, ...NET.inputs.map(({ width, fixed }) => (fixed ? 1 : steps) * width)];
    lengths.push(kept * outputSize);
    let scratch = this.#state;
    const starts = lengths.map((length) => {
      const start = scratch;
      scratch += aligned(length * NET.bytes);
      return start;
    });
    const end = scratch + NET.scratch + NET.scratchPerStep * steps;
    if (end > 2 ** 31) throw new RangeError(`${steps} steps need more than 2 GiB; give fewer at a time`);
    this.#memory.grow(Math.max(0, Math.ceil((end - this.#memory.buffer.byteLength) / PAGE)));
    const [state, ...arrays] = lengths.map((length, k) => new Numbers(this.#memory.buffer, starts[k], length));
    const addresses = [starts[0], scratch, ...starts.slice(1), steps];
    const sequence = this.#functions[`${NET.name}_sequence`];
    this.#call = { steps, state, y: arrays.pop(), arrays, addresses, sequence };
  }
}

function check(name, array, length) {
  if (array?.length === length) return array;
  throw new RangeError(`${name} has ${array?.length ?? "no"} numbers; expected ${length}`);
}
