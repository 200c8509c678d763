// The harness's system in WebAssembly: node wasm.mjs PROGRAM
import { appendFileSync, openSync, readFileSync, readSync, writeFileSync } from "node:fs";

const input = openSync("input");
const bytes = (start, size) => new Uint8Array(instance.exports.memory.buffer, start, size);
const env = {
  get: (start, size) => size && readSync(input, bytes(start, size)),
  put: (start, size) => appendFileSync("output", bytes(start, size)),
  round_upwards: () => 0,
};
const { instance } = await WebAssembly.instantiate(readFileSync(process.argv[2]), { env });
writeFileSync("output", "");
process.exit(instance.exports.main());
