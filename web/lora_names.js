// Refreshes the frontend's LoRA lists after the trainer has saved a file.

import { api } from "../../scripts/api.js"
import { app } from "../../scripts/app.js"

const LOADER_TYPE = "UltraStyleLoadSSE"

let registeredNames

const serializeNames = (definition) => JSON.stringify(definition.input.required.lora_name)

export function recordLoraNames(definition) {
  if (definition.name === LOADER_TYPE) registeredNames = serializeNames(definition)
}

/** A full refresh takes seconds with many node packs, so one definition is compared first. */
async function refreshIfChanged() {
  const response = await api.fetchApi(`/object_info/${LOADER_TYPE}`)
  const names = serializeNames((await response.json())[LOADER_TYPE])
  if (names === registeredNames) return
  registeredNames = names
  await app.refreshComboInNodes()
}

export function watchLoraNames() {
  // The trainer's output has `text`. Its workflow can be in a background tab.
  api.addEventListener("executed", ({ detail }) => detail.output?.text && refreshIfChanged())
  // A canceled or failed training can have saved its first adapter.
  api.addEventListener("execution_interrupted", refreshIfChanged)
  api.addEventListener("execution_error", refreshIfChanged)
}
