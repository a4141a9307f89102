// Scenarios for the official AG-UI client. The arguments are a scenario, the API's URL and a token.
import assert from "node:assert/strict";
import { HttpAgent } from "@ag-ui/client";

const [scenario, apiUrl, token] = process.argv.slice(2);
const headers = { Authorization: `Bearer ${token}` };
const createAgent = () => new HttpAgent({ url: `${apiUrl}ag-ui`, threadId: "c", headers });
const agent = createAgent();

/** Run `client`, first adding `text` as a user message, and return the run's events. */
async function run({ text, client = agent, ...parameters } = {}) {
  const events = [];
  if (text) client.addMessage({ id: crypto.randomUUID(), role: "user", content: text });
  await client.runAgent(parameters, { onEvent: ({ event }) => void events.push(event) });
  return events;
}

const summarizeMessages = (client = agent) =>
  client.messages
    .filter(({ role }) => role !== "reasoning")
    .map(({ content, toolCalls }) => content || toolCalls.map((call) => call.function.name).join());

const approveAll = (client = agent, payload = { approved: true }) =>
  client.pendingInterrupts.map(({ id }) => ({ interruptId: id, status: "resolved", payload }));

const scenarios = {
  async approval_client_tool_and_regenerate() {
    const first = await run({ text: "refund locate" });
    assert.equal(first.find(({ type }) => type === "TOOL_CALL_ARGS").delta[0], "{");
    assert.equal(agent.messages[1].toolCalls[0].function.arguments, '{"cents":500}');
    const resume = approveAll(agent, { approved: true, editedArgs: { cents: 250 } });
    const [toolCallId] = (await run({ resume })).at(-1).outcome.pendingToolCallIds;
    agent.addMessage({ id: "result", role: "tool", toolCallId, content: "Oslo" });
    await run();
    const expected = summarizeMessages();
    assert.deepEqual(expected.slice(3), ["locate", "Oslo", "Answer 3."]);
    assert.equal(agent.messages.at(-2).content, "Thinking.");
    agent.setMessages(agent.messages.slice(0, 1));
    await run();
    assert.deepEqual(summarizeMessages(), expected.with(-1, "Answer 4."));
  },

  async reload_and_edit() {
    await run({ text: "hello" });
    await run({ text: "refund+locate" });
    const client = createAgent();
    await run({ client });
    assert.deepEqual(summarizeMessages(client), ["hello", "Answer 1.", "refund+locate", "refund"]);
    assert.deepEqual(summarizeMessages(), summarizeMessages(client));
    assert.deepEqual(client.pendingInterrupts, agent.pendingInterrupts);
    await run({ client, resume: approveAll(client, { approved: false }) });
    client.setMessages([{ ...client.messages[0], content: "good day" }]);
    await run({ client });
    const reloaded = createAgent();
    await run({ client: reloaded });
    assert.deepEqual(summarizeMessages(reloaded), ["good day", "Answer 3."]);
  },

  async retries() {
    await run({ text: "flaky" });
    await run({ text: "refund fail" });
    const resume = approveAll();
    assert.equal((await run({ resume })).at(-1).type, "RUN_ERROR");
    await run({ resume });
    const expected = ["flaky", "Answer 2.", "refund fail", "refund", '{"refunded":500}', "Answer 5."];
    assert.deepEqual(summarizeMessages(), expected);
  },

  async state() {
    agent.setState({ theme: "dark" });
    await run({ text: "notify" });
    assert.deepEqual(agent.state, { theme: "dark", notified: true });
  },
};

await scenarios[scenario]();
