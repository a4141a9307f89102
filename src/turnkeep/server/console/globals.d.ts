// Standard APIs that TypeScript's libraries do not declare.

interface JSON {
  rawJSON(text: string): { rawJSON: string };
  isRawJSON(value: unknown): value is { rawJSON: string };
}
