// Drives the dashboard of three real nodes in headless Chromium. With SCREENSHOTS=FOLDER it also
// saves pictures.

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join, resolve } from "node:path";
import { after, test } from "node:test";
import { chromium } from "playwright-core";

const SOLOCRON = resolve(process.env.CARGO_TARGET_DIR ?? "../../target", "debug/solocron");
const [TOKEN, READ_TOKEN] = ["operator-0123456789", "reader-0123456789"];
const MARKUP = "<img src=x onerror=alert(1)>";
const JOBS = `
defaults = { timezone = "Europe/Berlin", backoff = "100ms" }
job = [
  { name = "settlement", schedule = "30 2 29 2 *", command = "echo settling $SOLOCRON_DATE; echo '${MARKUP}'; echo $SOLOCRON_IDEMPOTENCY_KEY >> keys; test -e mended || { echo the bank is closed; exit 4; }" },
  { name = "reconciliation", after = "settlement", command = "true" },
  { name = "exchange-rates", schedule = "@every 2s", command = "sleep 0.$((SOLOCRON_FENCING_TOKEN % 7 + 2)); echo 31 rates stored" },
  { name = "send-receipts", schedule = "* * * * * *", command = "sleep 0.2; test $((SOLOCRON_FENCING_TOKEN % 9)) != 0", retries = 1 },
  { name = "warm-cache", schedule = "@every 3s", command = "sleep 1" },
  { name = "invoices", schedule = "0 6 LW * *", command = "true" },
  { name = "rebuild-index", schedule = "0 4 29 2 *", command = "echo indexing; sleep 600" },
]`;

const folder = mkdtempSync(join(tmpdir(), "solocron-browser-"));
/** @type {import("node:child_process").ChildProcess[]} */
const nodes = [];

/** @type {(name: string, jobs: string) => Promise<string>} */
const startNode = (name, jobs) => {
  const namespace = name.startsWith("pod") ? "billing" : name;
  const top = `store = "sqlite:${namespace}.db"\nnamespace = "${namespace}"\ntoken = "${TOKEN}"\nread_token = "${READ_TOKEN}"`;
  writeFileSync(join(folder, `${name}.toml`), `${top}\n${jobs}`);
  const node = spawn(SOLOCRON, ["run", "-c", `${name}.toml`, "--node", name, "--listen", "127.0.0.1:0"], { cwd: folder });
  nodes.push(node);
  let log = "";
  return new Promise((ready, failed) => {
    node.on("exit", () => failed(new Error(log)));
    node.stderr.on("data", (text) => {
      log += text;
      if (log.includes("INFO ready")) ready(`${log.match(/http:\S+/)}`);
    });
  });
};

/** @type {(...words: string[]) => unknown} */
const solocron = (...words) => execFileSync(SOLOCRON, [...words, "-c", "pod-a.toml"], { cwd: folder, stdio: "pipe" });

const browser = await chromium.launch({
  executablePath: process.env.CHROMIUM ?? execFileSync("sh", ["-c", "command -v chromium"]).toString().trim(),
});
after(async () => {
  await browser.close();
  await Promise.all(nodes.map((node) => node.kill("SIGKILL") && once(node, "exit")));
  rmSync(folder, { recursive: true, force: true, maxRetries: 10 });
});
const [site] = await Promise.all(["pod-a", "pod-b", "pod-c"].map((name) => startNode(name, JOBS)));

/** @typedef {import("playwright-core").Page} Page */

/** @type {(name: string, address: () => string | Promise<string>, body: (page: Page) => Promise<void>) => void} */
const pageTest = (name, address, body) =>
  void test(name, { timeout: 180_000 }, async () => {
    const page = await browser.newPage({ viewport: { width: 1200, height: 620 } });
    /** @type {string[]} */
    const problems = [];
    page.setDefaultTimeout(60_000);
    page.on("pageerror", (error) => problems.push(error.message));
    page.on("console", (message) => message.text().includes("Content Security") && problems.push(message.text()));
    page.on("request", (request) => request.url().startsWith("http://127.0.0.1:") || problems.push(request.url()));
    await page.goto(await address());
    await body(page);
    assert.deepEqual(problems, []);
    await page.close();
  });

/** @type {(page: Page, name: string) => Promise<unknown>} */
const picture = async (page, name) =>
  process.env.SCREENSHOTS && page.screenshot({ path: join(process.env.SCREENSHOTS, `${name}.png`), fullPage: true });

/** @type {(page: Page, button: string) => Promise<void>} */
const confirm = async (page, button) => {
  await page.getByRole("button", { name: button }).first().click();
  await page.getByRole("button", { name: "Confirm" }).click();
};

const signedIn = () => `${site}/#token=${TOKEN}`;

pageTest("a failed settlement is found, read and run again from the keyboard", signedIn, async (page) => {
  assert.throws(() => solocron("rerun", "settlement", "--tick", "2024-02-29", "--wait"));
  await page.getByRole("link", { name: /^failing/ }).press("Enter");
  await page.getByRole("link", { name: "invoices" }).waitFor({ state: "detached" });
  await page.getByRole("link", { name: "settlement" }).press("Enter");
  await page.getByText("the bank is closed").waitFor();
  assert.ok((await page.locator("pre").innerText()).includes(MARKUP));
  assert.equal(await page.locator("img").count(), 0);
  await page.getByText(/2024-02-29 02:30:00 CET, attempt 1, on pod-/).waitFor();
  await picture(page, "failed");

  writeFileSync(join(folder, "mended"), "");
  await page.getByRole("button", { name: "Rerun" }).press("Enter");
  await page.keyboard.type("night shift\n");
  await page.getByRole("row", { name: /succeeded 2 pod-.*night shift \(web\)/ }).waitFor();
  assert.equal(readFileSync(join(folder, "keys"), "utf8"), "billing:settlement:2024-02-29T01:30:00Z\n".repeat(2));
  assert.ok(!page.url().includes(TOKEN));
});

pageTest("a job is run, followed, cancelled and paused", signedIn, async (page) => {
  await page.getByRole("link", { name: "rebuild-index" }).click();
  await confirm(page, "Run now");
  await page.getByText("indexing").waitFor();
  await confirm(page, "Cancel");
  await page.getByRole("row", { name: /cancelled by web/ }).waitFor();
  await page.getByRole("button", { name: "Pause" }).click();
  await page.keyboard.type("schema migration\n");
  await page.getByText("by web: schema migration").waitFor();
  assert.match(`${solocron("status")}`, /paused by web: schema migration/);
});

pageTest("the list is live and keeps the focus, in light and dark", signedIn, async (page) => {
  const row = page.getByRole("row", { name: /exchange-rates/ });
  await row.getByRole("link").focus();
  const outcomes = Math.min(15, await row.locator(".strip i").count());
  await row.locator(".strip i").nth(process.env.SCREENSHOTS ? 15 : outcomes).waitFor();
  assert.equal(await page.locator(":focus").innerText(), "exchange-rates");
  await page.locator(":focus").blur();
  await picture(page, "dashboard");
  const background = () => page.evaluate(() => getComputedStyle(document.body).backgroundColor);
  const light = await background();
  await page.emulateMedia({ colorScheme: "dark" });
  assert.notEqual(await background(), light);

  await page.getByRole("link", { name: "Timeline" }).click();
  await page.locator(".lanes a.succeeded").first().waitFor({ state: "attached" });
  assert.deepEqual(await page.locator(".lanes > b").allInnerTexts(), ["pod-a", "pod-b", "pod-c"]);
  await picture(page, "timeline");
  await page.goto(`${site}/#/job?name=exchange-rates`);
  await page.getByText("Every 2s").first().waitFor();
  await page.locator(".plot rect").first().waitFor();
  await picture(page, "job");
  await page.getByRole("button", { name: "light and dark" }).click();
  assert.equal(await background(), light);
  await page.getByRole("link", { name: "Nodes" }).click();
  await page.getByRole("row", { name: /pod-c running/ }).waitFor();
});

pageTest("nothing shows without a token, and a reader gets no buttons", () => `${site}/#/job?name=invoices`, async (page) => {
  await page.getByLabel("Token").fill("wrong");
  assert.ok(!(await page.locator("body").innerText()).includes("billing"));
  await page.getByLabel("Token").fill(READ_TOKEN);
  await page.keyboard.press("Enter");
  await page.getByRole("heading", { name: "invoices" }).waitFor();
  assert.equal(await page.locator("main button").count(), 0);
});

const manyJobs = async () => {
  const jobs = Array.from({ length: 10_000 }, (_, number) => `[[job]]\nname = "tenant-${number}"\n`);
  return `${await startNode("many", `defaults = { schedule = "0 0 29 2 *", command = "true" }\n${jobs.join("")}`)}/#token=${TOKEN}`;
};

pageTest("10,000 jobs are paged and searched", manyJobs, async (page) => {
  await page.getByRole("link", { name: "Next" }).click();
  await page.getByText("51–100 of 10000").waitFor();
  await page.keyboard.type("/T-9876");
  await page.getByText("of 10000").waitFor({ state: "detached" });
  await page.locator("tbody tr").nth(1).waitFor({ state: "detached" });
  assert.equal(await page.locator("tbody a").innerText(), "tenant-9876");
});
