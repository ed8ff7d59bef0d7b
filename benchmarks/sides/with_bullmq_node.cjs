// BullMQ for Node: 50 jobs at once, removed when complete. Arguments: MEASURE STORE COUNT.
const assert = require("node:assert");
const { setTimeout: sleep } = require("node:timers/promises");
const { Queue, Worker } = require("bullmq");

async function main(measure, store, count) {
  const connection = { host: "127.0.0.1", port: Number(new URL(store).port) };
  const queue = new Queue("q", { connection });
  const waiting = () => queue.getJobCountByTypes("delayed", "waiting", "active");
  const delay = measure === "drain" ? 1000 : 3600000;
  const jobs = Array.from({ length: Number(count) }, (_, n) => (
    { name: "job", data: `chat:${n}`, opts: { jobId: `chat-${n}`, delay, removeOnComplete: true } }
  ));
  assert.equal(await waiting(), 0);

  let began = performance.now();
  for (let start = 0; start < jobs.length; start += 1000) {
    await queue.addBulk(jobs.slice(start, start + 1000));
  }
  let ended = performance.now();
  assert.equal(await waiting(), jobs.length);
  if (measure === "drain") {
    await sleep(1100);
    const done = new Set();
    began = performance.now();
    new Worker("q", async (job) => { done.add(job.data); }, { connection, concurrency: 50 });
    while (done.size < jobs.length || await waiting()) await sleep(5);
    ended = performance.now();
  }
  console.log(jobs.length / (ended - began) * 1000);
  process.exit(0);
}

main(...process.argv.slice(2));
