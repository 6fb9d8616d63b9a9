// Opens a preview in Chromium, has a file changed, and prints the page's text before and after.
// Its arguments are Chromium's path, the preview's link, and the file's URL. TOKEN may write the file.

import { chromium } from "playwright-core";

const [executablePath, link, file] = process.argv.slice(2);
const args = ["--disable-background-networking", "--disable-component-update", "--disable-quic"];
const browser = await chromium.launch({ executablePath, args });
try {
  const page = await browser.newPage();
  const connected = page.waitForEvent("console", (message) => message.text().includes("[vite] connected"));
  await page.goto(link);
  await connected;
  const before = await page.locator("h1:not(:empty)").textContent();
  await page.evaluate(() => (window.isSamePage = true));

  const headers = { authorization: `Bearer ${process.env.TOKEN}` };
  await fetch(file, { method: "PUT", headers, body: "export default 'second'" });
  const after = await page.locator("h1", { hasText: "second" }).textContent();
  const [isSamePage, cookie] = await page.evaluate(() => [window.isSamePage, document.cookie]);
  console.log(JSON.stringify({ before, after, isSamePage, cookie, query: new URL(page.url()).search }));
} finally {
  await browser.close();
}
