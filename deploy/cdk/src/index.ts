export * from "./activity";
export { type ActivityOptions, type NamedLimit } from "./options";
export * from "./worker";
