// The live page's line to its coordinator. The server holds each request for a while, or until the
// job ends. So the page hears of the end, also in a tab whose timers the browser has slowed.

const WAIT_SECONDS = { shown: 1, hidden: 10 };
// An answer is warned of when it is this late, and given up when the patience has run out.
const LATE_SECONDS = 5;
const PATIENCE_SECONDS = 120;
const TILE_SECONDS = 15;
const RETRY_MILLISECONDS = 2000;

class Connection {
  // Whether the server is known to be the job's. Another user may take its port once it has gone.
  #isTrusted = true;
  #isLate = false;
  #poll = new AbortController();

  async #ask(path, signal = new AbortController().signal) {
    const answer = await fetch(path, {
      signal: AbortSignal.any([signal, AbortSignal.timeout(PATIENCE_SECONDS * 1000)]),
    });
    if (!answer.ok) throw new Error("refused", { cause: await answer.text() });
    return answer.json();
  }

  async tile(revision, level, index) {
    if (!this.#isTrusted || this.#isLate) throw new Error("there is no coordinator");
    return this.#ask(`tiles/${revision}/${level}/${index}`, AbortSignal.timeout(TILE_SECONDS * 1000));
  }

  // The page's path is its password, so the server must show that it knows it before it is sent.
  async #checkServer() {
    const secret = location.pathname.match(/^\/([0-9a-f]{32})\/$/)?.[1];
    if (secret) {
      const [challenge, bytes] = [crypto.randomUUID(), (text) => new TextEncoder().encode(text)];
      const key = await crypto.subtle.importKey("raw", bytes(secret), { name: "HMAC", hash: "SHA-256" }, false, [
        "verify",
      ]);
      const proof = new Uint8Array(await this.#ask(`/proof/${challenge}`));
      if (!(await crypto.subtle.verify("HMAC", key, proof, bytes(challenge)))) throw new Error("it is another server");
    }
    this.#isTrusted = true;
  }

  // It never ends, since the job may be launched again.
  async follow(onData, onSilence) {
    document.addEventListener("visibilitychange", () => document.hidden || this.#poll.abort());
    for (;;) {
      const wait = this.#poll.signal.aborted ? 0 : WAIT_SECONDS[document.hidden ? "hidden" : "shown"];
      this.#poll = new AbortController();
      try {
        if (!this.#isTrusted) await this.#checkServer();
        const warn = () => {
          this.#isLate = true;
          onSilence("The coordinator is late to answer.");
        };
        const warning = setTimeout(warn, (wait + LATE_SECONDS) * 1000);
        const data = await this.#ask(`data.json?wait=${wait}`, this.#poll.signal).finally(() => clearTimeout(warning));
        this.#isLate = false;
        onData(data);
        if (isUnderWay(data.runs[0].status)) continue;
        // In the server's last second, tiles may still be had.
        await new Promise((resolve) => setTimeout(resolve, RETRY_MILLISECONDS / 4));
      } catch (error) {
        if (error.name === "AbortError") continue;
        onSilence(
          error.cause && this.#isTrusted
            ? `The coordinator says: ${error.cause.trim()}.`
            : "The coordinator does not answer.",
        );
      }
      this.#isTrusted = false;
      await new Promise((resolve) => setTimeout(resolve, RETRY_MILLISECONDS));
    }
  }
}
