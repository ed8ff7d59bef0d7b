// As measure.py, for the sides that run on Node: SIDE MEASURE STORE COUNT.
const assert = require("node:assert");
const { setTimeout: sleep } = require("node:timers/promises");

const now = () => performance.timeOrigin + performance.now();

async function publish(side, keys) {
  const began = now();
  await side.publishMany(keys);
  const took = now() - began;
  assert.equal(await side.waiting(), keys.length);
  return [keys.length / took * 1000];
}

async function drain(side, keys, wait) {
  const done = new Set();
  let began;
  await side.publishMany(keys);
  await side.work(async (key) => {
    began ??= now();
    done.add(key);
    if (wait) await sleep(wait);
  }, wait && 100);
  while (done.size < keys.length || await side.waiting()) await sleep(5);
  return [keys.length / (now() - began) * 1000];
}

async function speak(side, keys) {
  const began = now();
  for (const number of keys.keys()) {
    await sleep(began + number * 5 - now());
    await side.publish(String(now()));
  }
  return [];
}

async function listen(side, keys) {
  const waits = [];
  await side.work(async (key) => { waits.push(now() - Number(key)); });
  console.log("ready");
  while (waits.length < keys.length) await sleep(100);
  const sorted = waits.slice(waits.length / 10).sort((a, b) => a - b);
  return [0.5, 0.99].map((share) => sorted[Math.floor(sorted.length * share)]);
}

async function main(name, measure, store, count) {
  const side = await require(`./with_${name}.cjs`)(store);
  const keys = Array.from({ length: Number(count) }, (_, number) => `chat:${number}`);
  const measures = { publish, drain, wait_async: () => drain(side, keys, 10), speak, listen };
  console.log(...await measures[measure](side, keys));
  process.exit(0);
}

main(...process.argv.slice(2));
