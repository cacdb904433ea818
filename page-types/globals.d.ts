// The types that the page's JSDoc refers to. `make lint-page` writes api.d.ts from the API's OpenAPI schema.

type Schemas = import("./api.d.ts").components["schemas"];
type Options = Record<string, any>;
type Job = Omit<Schemas["Job"], "options"> & { options: Options };
type Artifact = Schemas["Artifact"];
type Capabilities = Schemas["Capabilities"];
type Failure = Schemas["Failure"];
type JobReport = Schemas["Report"];
type Validation = Schemas["Validation"];

type Problem = { message: string; hint?: string; status?: number };
type JobEvent = { kind: "stage"; stage: string; progress: number | null } | { kind: "log"; line: string };
/** A file with the path that it is sent under. */
type Named = [string, Blob];

type Child = Node | string | boolean | null | undefined | Child[];
type ElementOf<Selector extends string> = (Selector extends `${infer Tag}.${string}` ? Tag : Selector) extends infer Tag
  ? Tag extends keyof HTMLElementTagNameMap ? HTMLElementTagNameMap[Tag] : HTMLElement
  : never;
