// Recognises chat messages: LangChain's classes, and the plain dicts of OpenAI and Anthropic.

const ROLES = new Map(Object.entries({
  human: "User", user: "User", ai: "Assistant", assistant: "Assistant", system: "System", developer: "System", tool: "Tool", function: "Tool",
}));

function roleOf(value) {
  const byClass = String(value.$type).match(/^(\w+)Message(Chunk)?$/)?.[1].toLowerCase();
  return ROLES.get(value.role) ?? ROLES.get(value.type) ?? ROLES.get(byClass);
}

export const isMessage = (value) =>
  value !== null && typeof value === "object" && ("content" in value || "tool_calls" in value) && roleOf(value) !== undefined;

// Text among the messages is the mark of a cut.
export const isChat = (value) => Array.isArray(value) && value.some(isMessage) && value.every((item) => isMessage(item) || typeof item === "string");

const STANDARD = new Set(
  "$type type role content name id tool_calls invalid_tool_calls tool_call_id status additional_kwargs response_metadata usage_metadata artifact".split(" "),
);

const listOf = (value) => (value == null || value === "" ? [] : Array.isArray(value) ? value : [value]);

// OpenAI's arguments are JSON text, and stay text: parsing would round a large integer.
const callOf = (call) => ({
  id: call?.id,
  name: String(call?.name ?? call?.function?.name ?? "a tool"),
  args: call?.args ?? call?.input ?? call?.function?.arguments ?? call,
});

export function messageOf(value) {
  const blocks = listOf(value.content);
  const isCall = (block) => block?.type === "tool_use" || block?.type === "tool_call";
  const calls = listOf(value.tool_calls);
  const others = Object.entries(value).filter(([key, item]) => !STANDARD.has(key) && item !== null);
  return {
    role: roleOf(value),
    name: typeof value.name === "string" ? value.name : null,
    parts: blocks.filter((block) => !isCall(block)).map((block) => (block?.type === "text" ? (block.text ?? block) : block)),
    calls: [...(calls.length ? calls : blocks.filter(isCall)), ...listOf(value.invalid_tool_calls)].map(callOf),
    others: others.length ? Object.fromEntries(others) : null,
    answers: value.tool_call_id,
    failed: value.status === "error",
  };
}
