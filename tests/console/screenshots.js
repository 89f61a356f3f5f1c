// Usage: node screenshots.js LOGIN_URL OUTPUT_DIRECTORY [DEVICE]
// Saves every page at desktop and phone width, in the light and the dark scheme.

import assert from "node:assert/strict";
import { launchBrowser, openConsole } from "./browser.js";

const [url, directory, device] = process.argv.slice(2);
assert.ok(url && directory, "expected a login URL and an output directory");
const browser = await launchBrowser();
for (const [size, width] of Object.entries({ desktop: 1360, phone: 390 })) {
  const { page, errors } = await openConsole(browser, url, { viewport: { width, height: 850 } });
  const devicePath = device ? `/devices/${device}` : await page.locator("a.name").first().getAttribute("href");
  const paths = { overview: "/", devices: "/devices", device: devicePath ?? "/", map: "/map", events: "/events" };
  for (const [name, path] of Object.entries(paths)) {
    await page.goto(new URL(path, url).href);
    for (const colorScheme of /** @type {const} */ (["light", "dark"])) {
      await page.emulateMedia({ colorScheme });
      await page.screenshot({ path: `${directory}/${name}-${size}-${colorScheme}.png`, fullPage: true });
    }
  }
  assert.deepEqual(errors, []);
}
await browser.close();
