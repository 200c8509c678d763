const PAGE = 65536;
const STACK_TOP = (NET.pages + 1) * PAGE; // the memory starts with the weights and a page of stack
const aligned = (bytes) => Math.ceil(bytes / 64) * 64;

/** Compiles the .wasm file, given as a URL or as bytes. By default it lies beside this one. */
export async function compile(source = new URL(`${NET.name}.wasm`, import.meta.url)) {
  if (typeof source !== "string" && !(source instanceof URL)) return WebAssembly.compile(source);
  if (source.protocol === "file:" && globalThis.process?.versions?.node) {
    const files = await import(/* webpackIgnore: true */ "node:fs/promises");
    return WebAssembly.compile(await files.readFile(source));
  }
  const response = await fetch(source);
  if (!response.ok) throw new Error(`cannot fetch ${source}: status ${response.status}`);
  return WebAssembly.compile(await response.arrayBuffer());
}

/** A new stream. `source` is as for `compile`. */
export async function load(source) {
  return new Stream(await compile(source));
}

/** The module's functions, of which one must be the export's `expected`. */
function instantiate(module, memory, expected) {
  const env = {
    __linear_memory: memory,
    __stack_pointer: new WebAssembly.Global({ value: "i32", mutable: true }, STACK_TOP),
    __indirect_function_table: new WebAssembly.Table({ element: "anyfunc", initial: 0 }),
  };
  const functions = new WebAssembly.Instance(module, { env }).exports;
  if (!functions[`${NET.name}_${expected}`]) throw new Error(`the module is not ${NET.name}.wasm`);
  return functions;
}
