// 100 jobs at once, removed when complete.
const { Queue, Worker } = require("bullmq");

module.exports = async (store) => {
  const connection = { host: "127.0.0.1", port: Number(new URL(store).port) };
  const queue = new Queue("q", { connection, defaultJobOptions: { removeOnComplete: true } });
  return {
    waiting: () => queue.getJobCountByTypes("waiting", "active"),
    publish: (key) => queue.add("job", key),
    async publishMany(keys) {
      for (let start = 0; start < keys.length; start += 1000) {
        await queue.addBulk(keys.slice(start, start + 1000).map((data) => ({ name: "job", data })));
      }
    },
    work: (job, concurrency = 100) => (
      new Worker("q", ({ data }) => job(data), { connection, concurrency }).waitUntilReady()
    ),
  };
};
