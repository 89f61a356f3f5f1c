// Starts Debian's Chromium, and logs in to the console.

import { chromium } from "playwright-core";

export function launchBrowser() {
  return chromium.launch({ executablePath: "/usr/bin/chromium", chromiumSandbox: process.getuid?.() !== 0 });
}

/** Opens `url`. The returned `errors` collect script errors, policy violations and foreign requests.
 * @param {import("playwright-core").Browser} browser
 * @param {string} url
 * @param {import("playwright-core").BrowserContextOptions} [options] */
export async function openConsole(browser, url, options) {
  const page = await browser.newPage(options);
  /** @type {string[]} */
  const errors = [];
  page.on("pageerror", (error) => errors.push(error.message));
  page.on("console", (message) => message.type() === "error" && errors.push(message.text()));
  page.on("request", (request) => {
    if (new URL(request.url()).origin !== new URL(url).origin) errors.push(request.url());
  });
  await page.goto(url);
  return { page, errors };
}
