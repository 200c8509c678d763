
/** One stream through a whole model. Each has a memory, and a copy of the weights, of its own. */
export class Stream {
  /** Typed arrays by the model's names. Fill the inputs, call `step`, and read the outputs. */
  inputs;
  outputs;
  state;
  #step;

  /** `module` is what `compile` gave. It can be posted to a worker or an audio worklet. */
  constructor(module) {
    const bytes = ({ kind, length }) => length * globalThis[kind].BYTES_PER_ELEMENT;
    let end = STACK_TOP + aligned(NET.stateBytes);
    const reserve = (size) => (end += aligned(size)) - aligned(size);
    const scratch = reserve(NET.scratch);
    const starts = [...NET.inputs, ...NET.outputs].map((array) => reserve(bytes(array)));
    const memory = new WebAssembly.Memory({ initial: Math.ceil(end / PAGE) });
    const step = instantiate(module, memory, "step")[`${NET.name}_step`];
    this.#step = step.bind(null, ...(NET.states.length ? [STACK_TOP] : []), scratch, ...starts);

    const views = (arrays, startOf) =>
      Object.freeze(
        Object.fromEntries(
          arrays.map((one) => [one.name, new globalThis[one.kind](memory.buffer, startOf(one), one.length)]),
        ),
      );
    let member = STACK_TOP;
    this.inputs = views(NET.inputs, () => starts.shift());
    this.outputs = views(NET.outputs, () => starts.shift());
    this.state = views(NET.states, (one) => (member += bytes(one)) - bytes(one));
  }

  /** Fills the state with zeros. */
  reset() {
    for (const array of Object.values(this.state)) {
      new Uint8Array(array.buffer, array.byteOffset, array.byteLength).fill(0);
    }
  }

  /** Runs one frame. It allocates nothing. */
  step() {
    if (this.#step()) throw new RangeError("an index or an integer is out of range");
  }
}
