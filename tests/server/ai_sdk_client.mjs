// Scenarios for the class behind `useChat`. The arguments are a scenario, the API's URL and a token.
import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";
import { Chat } from "@ai-sdk/react";
import * as ai from "ai";

const [scenario, apiUrl, token] = process.argv.slice(2);
const headers = { Authorization: `Bearer ${token}` };
const clientCalls = [];

/** Return a chat with the stored messages, as a page has after it loads. */
async function loadChat() {
  const messages = await (await fetch(`${apiUrl}chat/c/messages`, { headers })).json();
  if (messages.length) await ai.validateUIMessages({ messages });
  const chat = new Chat({
    id: "c",
    messages,
    transport: new ai.DefaultChatTransport({ api: `${apiUrl}chat`, headers }),
    sendAutomaticallyWhen: (options) =>
      ai.lastAssistantMessageIsCompleteWithApprovalResponses(options) ||
      ai.lastAssistantMessageIsCompleteWithToolCalls(options),
    onToolCall({ toolCall: { toolName, toolCallId } }) {
      clientCalls.push(toolName);
      chat.addToolOutput({ tool: toolName, toolCallId, output: { city: "Oslo" } });
    },
  });
  return chat;
}

const summarizeParts = ({ parts }) =>
  parts
    .filter(({ type }) => type !== "step-start" && type !== "reasoning")
    .map((part) => part.text ?? (part.state ? `${part.type} ${part.state}` : part.type));

async function waitForText(chat, text, status = "ready") {
  const deadline = Date.now() + 30_000;
  while (chat.status !== status || !chat.lastMessage || summarizeParts(chat.lastMessage).at(-1) !== text) {
    assert.ok(!chat.error && Date.now() < deadline, chat.error ?? JSON.stringify(chat.messages));
    await sleep(5);
  }
}

function answerApproval(chat, approved) {
  const { approval } = chat.lastMessage.parts.find(({ state }) => state === "approval-requested");
  return chat.addToolApprovalResponse({ id: approval.id, approved });
}

async function assertEqualsStoredChat(chat) {
  const summarize = ({ messages }) => messages.map((item) => [item.id, summarizeParts(item)]);
  assert.deepEqual(summarize(chat), summarize(await loadChat()));
}

const chat = await loadChat();
const scenarios = {
  async approval_client_tool_and_regenerate() {
    await chat.sendMessage({ text: "refund locate" });
    assert.deepEqual(chat.lastMessage.parts.at(-1).input, { cents: 500 });
    await answerApproval(chat, true);
    await waitForText(chat, "Answer 3.");
    await chat.regenerate();
    const outputs = chat.lastMessage.parts.flatMap((part) => part.output ?? part.text ?? []);
    assert.deepEqual(outputs, [{ refunded: 500 }, { city: "Oslo" }, "Thinking.", "Answer 4."]);
    assert.deepEqual(clientCalls, ["locate"]);
    await assertEqualsStoredChat(chat);
  },

  async blocked_calls() {
    await chat.sendMessage({ text: "refund+locate" });
    assert.deepEqual([summarizeParts(chat.lastMessage), clientCalls], [["tool-refund approval-requested"], []]);
    await answerApproval(chat, false);
    await waitForText(chat, "Answer 2.");
    await chat.sendMessage({ text: "locate+refund" });
    await waitForText(chat, "tool-refund approval-requested");
    await answerApproval(chat, true);
    await waitForText(chat, "Answer 4.");
    assert.deepEqual(clientCalls, ["locate", "locate"]);
    await assertEqualsStoredChat(chat);
  },

  async approval_beside_a_webhook() {
    await chat.sendMessage({ text: "transfer+refund" });
    const reloaded = await loadChat();
    const listTypes = ({ lastMessage }) => lastMessage.parts.map(({ type }) => type);
    assert.deepEqual(listTypes(reloaded), listTypes(chat));
    await answerApproval(chat, true);
    await waitForText(chat, "tool-refund input-available");
    const [{ id }] = chat.lastMessage.metadata.questions;
    await fetch(`${apiUrl}conversations/c/decisions`, {
      method: "POST",
      headers: { ...headers, "Content-Type": "application/json" },
      body: JSON.stringify({ type: "resolve", id, result: "Settled." }),
    });
    await chat.resumeStream();
    await waitForText(chat, "Answer 2.");
    await assertEqualsStoredChat(chat);
  },

  async approval_after_a_reply() {
    await chat.sendMessage({ text: "ask_user+refund" });
    await chat.sendMessage({ text: "Savings" });
    await answerApproval(chat, true);
    await waitForText(chat, "Answer 2.");
  },

  async client_tool_beside_a_delegate() {
    await chat.sendMessage({ text: "locate+__delegate_to" });
    await answerApproval(chat, true);
    await waitForText(chat, "Answer 2.");
    assert.equal(chat.lastMessage.parts.filter(({ type }) => type === "tool-locate").length, 1);
  },

  async reload_and_delegate() {
    await chat.sendMessage({ text: "__delegate_to" });
    const reloaded = await loadChat();
    await reloaded.resumeStream();
    await answerApproval(reloaded, true);
    await waitForText(reloaded, "Answer 2.");
    assert.equal(reloaded.messages.length, 2);
    assert.ok(!summarizeParts(reloaded.lastMessage).some((text) => /approval|input/.test(text)));
  },

  async reconnect_stop_and_edit() {
    const sending = chat.sendMessage({ text: "hold" });
    await waitForText(chat, "Answer ", "streaming");
    await Promise.all([chat.stop(), sending]);
    const reloaded = await loadChat();
    const resuming = reloaded.resumeStream();
    await waitForText(reloaded, "Answer ", "streaming");
    await chat.sendMessage({ text: "never mind" });
    await resuming;
    assert.equal(reloaded.lastMessage.metadata.status, "cancelled");
    await waitForText(chat, "Answer 2.");
    const files = [{ type: "file", mediaType: "image/png", url: "data:image/png;base64,aGk=" }];
    await chat.sendMessage({ text: "look", files, messageId: chat.messages[0].id });
    assert.deepEqual(chat.messages.map(summarizeParts), [["file", "look"], ["Answer 3."]]);
    await assertEqualsStoredChat(chat);
  },

  async retries() {
    await chat.sendMessage({ text: "flaky" });
    assert.deepEqual(summarizeParts(chat.lastMessage), ["Answer 2."]);
    await chat.sendMessage({ text: "notify fail" });
    assert.match(chat.error.message, /Unavailable/);
    await chat.regenerate();
    assert.deepEqual(summarizeParts(chat.lastMessage), ["tool-notify output-available", "Answer 5."]);
    await assertEqualsStoredChat(chat);
  },

  async reply() {
    await chat.sendMessage({ text: "ask_user" });
    assert.equal(chat.lastMessage.metadata.questions[0].prompt, "Which?");
    await chat.sendMessage({ text: "Savings" });
    await chat.regenerate();
    assert.deepEqual(chat.messages.slice(2).map(summarizeParts), [["Savings"], ["Answer 3."]]);
    const listIds = ({ messages }) => messages.map(({ id }) => id).slice(2);
    assert.deepEqual(listIds(chat), listIds(await loadChat()));
  },
};

await scenarios[scenario]();
