// Access to a node's events and outputs in ComfyUI's frontend.

import { api } from "../../scripts/api.js"
import { app } from "../../scripts/app.js"

const POLL_INTERVAL_MILLISECONDS = 250

export const getViewUrl = (file) => (file ? api.apiURL(`/view?${new URLSearchParams(file)}`) : "")

const getLocatorId = (node) => (node.graph.isRootGraph ? node.id : `${node.graph.id}:${node.id}`)

/** Returns the UI output of the node's last run, which outlives a workflow undo or tab change. */
export const getNodeOutput = (node) => app.nodeOutputs[getLocatorId(node)] ?? {}

export const getLivePreviewUrls = (node) => app.nodePreviewImages[getLocatorId(node)] ?? []

/** Calls each of `hooks` before the node's method of the same name. */
export function addNodeHooks(node, hooks) {
  for (const [name, hook] of Object.entries(hooks)) {
    const previousMethod = node[name]
    node[name] = function (...parameters) {
      hook(...parameters)
      return previousMethod?.apply(this, parameters)
    }
  }
}

/** Calls `update` periodically, because no event tells a node of a change to an upstream node. */
export function pollWhileDisplayed(node, update) {
  let timer
  addNodeHooks(node, {
    onAdded() {
      clearInterval(timer)
      const updateIfDisplayed = () => node.graph && node.graph === app.canvas.graph && update()
      timer = setInterval(updateIfDisplayed, POLL_INTERVAL_MILLISECONDS)
    },
    onRemoved: () => clearInterval(timer),
  })
}

/**
 * Calls `onOutput` after each run of the node. `onExecuted` alone misses a run that finishes in a
 * background tab, and the output alone misses a cached run. `state` stores the last seen output.
 */
export function watchNodeOutput(node, onOutput, state = {}) {
  addNodeHooks(node, { onExecuted: onOutput })
  pollWhileDisplayed(node, () => {
    const output = JSON.stringify(getNodeOutput(node))
    if (output === "{}" || output === state.output) return
    state.output = output
    onOutput()
  })
}
