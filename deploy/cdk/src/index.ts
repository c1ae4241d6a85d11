export * from "./activity";
export { type ActivityOptions } from "./options";
export * from "./worker";
