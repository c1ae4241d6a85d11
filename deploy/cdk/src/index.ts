export * from "./activity";
export * from "./worker";
