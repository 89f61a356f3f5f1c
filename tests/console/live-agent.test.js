// Run by tests/integration/console.rs, which provides an enforcing agent with two devices.
// `front-door` is restricted, and keeps trying to reach port 8081 of a server.

import assert from "node:assert/strict";
import { after, test } from "node:test";
import { launchBrowser, openConsole } from "./browser.js";

const { CONSOLE_URL: url, HOSTILE_NAME: hostileName } = process.env;
assert.ok(url && hostileName, "CONSOLE_URL and HOSTILE_NAME must be set");
const browser = await launchBrowser();
after(() => browser.close());

test("finds, explains and releases a device by keyboard", async () => {
  const { page, errors } = await openConsole(browser, url);
  assert.doesNotMatch(page.url(), /token/);
  await page.keyboard.type("gd");
  await page.waitForURL("**/devices");
  await page.getByRole("link", { name: hostileName }).waitFor();
  await page.keyboard.press("/");
  await page.keyboard.type("front");
  await page.getByText("1–1 of 1").waitFor();
  await page.getByRole("link", { name: "front-door" }).press("Enter");
  const finding = await page.locator(".finding").innerText();
  assert.match(finding, /Why it is restricted.*by an operator.*The block is in force/s);
  const download = page.waitForEvent("download");
  await page.getByRole("link", { name: "Download the capture" }).click();
  assert.equal(await (await download).failure(), null);
  await page.getByRole("button", { name: "Release" }).press("Enter");
  await page.locator(".finding").waitFor({ state: "detached" });
  // No reload: the page must show the new traffic by itself.
  await page.getByRole("row", { name: /tcp\/8081.*kB/ }).waitFor();
  await page.getByText("Rename").press("Enter");
  await page.getByLabel("New name").fill("Main entrance");
  await page.keyboard.press("Enter");
  await page.getByRole("heading", { name: /Main entrance/ }).waitFor();
  await page.getByRole("link", { name: "Show on the map" }).click();
  await page.getByRole("row", { name: /Main entrance.*tcp\/8081/ }).waitFor();
  assert.deepEqual(errors, []);
});

test("quarantines on a phone, and shows a device's text as text", async () => {
  const { page, errors } = await openConsole(browser, url, {
    viewport: { width: 360, height: 740 },
    colorScheme: "dark",
  });
  await page.getByRole("link", { name: hostileName }).first().click();
  await page.locator("summary", { hasText: "Quarantine" }).click();
  await page.getByRole("button", { name: "Quarantine now" }).click();
  await page.getByRole("heading", { name: "Why it is quarantined" }).waitFor();
  for (const path of [page.url(), "/", "/devices", "/map", "/events"]) {
    await page.goto(new URL(path, url).href);
    assert.equal(await page.locator("main img").count(), 0, path);
    assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 360, path);
  }
  assert.deepEqual(errors, []);
});

test("records who adds a note and who acknowledges", async () => {
  const { page, errors } = await openConsole(browser, url);
  await page.getByRole("link", { name: "Events", exact: true }).first().click();
  await page.waitForURL("**/events");
  await page.getByText("Add note").first().click();
  await page.getByRole("textbox", { name: "Note" }).fill("<b>checked</b>");
  await page.getByRole("button", { name: "Save" }).click();
  await page.locator("blockquote", { hasText: "<b>checked</b>" }).waitFor();
  await page.getByRole("button", { name: "Acknowledge", exact: true }).first().click();
  await page.getByText(/acknowledged by \w/).waitFor();
  assert.deepEqual(errors, []);
});
