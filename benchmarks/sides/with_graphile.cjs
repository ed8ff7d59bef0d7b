// 24 jobs at once, with its batching on: a local queue of 500, and completions sent together.
const { Logger, makeWorkerUtils, run } = require("graphile-worker");

module.exports = async (connectionString) => {
  const options = { connectionString, logger: new Logger(() => () => {}) };
  const utils = await makeWorkerUtils(options);
  await utils.migrate();
  const count = "SELECT count(*)::int FROM graphile_worker._private_jobs";
  const batching = { localQueue: { size: 500 }, completeJobBatchDelay: 0, failJobBatchDelay: 0 };
  return {
    waiting: () => utils.withPgClient(async (client) => (await client.query(count)).rows[0].count),
    publish: (key) => utils.addJob("job", { key }),
    async publishMany(keys) {
      for (let start = 0; start < keys.length; start += 1000) {
        const some = keys.slice(start, start + 1000);
        await utils.addJobs(some.map((key) => ({ identifier: "job", payload: { key } })));
      }
    },
    work: (job, concurrency = 24) => run({
      ...options,
      concurrency,
      preset: { worker: batching },
      taskList: { job: ({ key }) => job(key) },
    }),
  };
};
