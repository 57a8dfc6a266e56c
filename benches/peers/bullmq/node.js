// BullMQ's job schedulers: one queue, a worker on each node, and each node registers a share of the
// jobs. It speaks the protocol in ../../cluster.py.
import { writeFileSync } from "node:fs";
import { Queue, Worker } from "bullmq";

/** @type {(name: string) => number} */
const number = (name) => Number(process.env[name]);
const nowMicros = () => Math.round((performance.timeOrigin + performance.now()) * 1000);
const connection = { host: "127.0.0.1", port: number("PORT") };

// No history and next to no events: its cheapest set-up.
const queue = new Queue("cron", { connection, streams: { events: { maxLen: 100 } } });
const opts = { removeOnComplete: true, removeOnFail: true };
const repeat = { pattern: String(process.env.CRON) };
const pending = [];
for (let job = number("NODE"); job < number("JOBS"); job += number("NODES")) {
  pending.push(queue.upsertJobScheduler(`job${job}`, repeat, { name: `${job}`, opts }));
  if (pending.length === 200) await Promise.all(pending.splice(0));
}
await Promise.all(pending);

/** @type {string[]} */
const starts = [];

/** @param {import("bullmq").Job} job Its id is `repeat:SCHEDULER:TICK`. */
async function note(job) {
  starts.push(`${job.name} ${job.id?.split(":").pop()} ${nowMicros()}\n`);
}

const worker = new Worker("cron", note, {
  connection,
  concurrency: number("CONCURRENCY"),
  lockDuration: number("LEASE_MS"),
  stalledInterval: number("LEASE_MS"),
});
worker.on("error", (error) => console.error(error));
await worker.waitUntilReady();

process.on("SIGTERM", () => {
  writeFileSync(String(process.env.OUT), starts.join(""));
  process.exit(0);
});
console.log(`ready ${nowMicros()}`);
