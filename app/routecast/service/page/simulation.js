// A simulated fleet: trips from /v1/example, replayed fix by fix through /v1/track.
//
// A vehicle is {id, points, emittedCount, trackedCount, state, report}. Its GPS has emitted the
// first `emittedCount` of `points`, and `state` covers the first `trackedCount`. `report` is its
// last successful item of a /v1/track response, if any.

import { sendPrimaryRequest, sendRequest } from "./api.js";

const MAX_TRIPS_PER_REQUEST = 100; // the limit on `count` in /v1/example
const HORIZON_M = 1500;
// Multiples of this number, modulo 1, are a low-discrepancy sequence.
const GOLDEN_RATIO = (1 + Math.sqrt(5)) / 2;

/** A method that rejects loses no fix and no state, so it can be called again. */
export class FleetSimulation {
  /** Keyed by id, in ascending order. */
  vehicles = new Map();
  arrivalCount = 0;
  errorCount = 0;
  /** The `model_version` of the last /v1/track response. */
  modelVersion;

  #spareTrips = [];
  #nextSeed = 0;
  #nextId = 1;
  #replacementCount = 0; // of vacancies that arrivals have left

  /** Return the vehicles that have a position. */
  getTrackedVehicles() {
    return [...this.vehicles.values()].filter((vehicle) => vehicle.report);
  }

  /** Remove arrived vehicles, and resize towards `vehicleCount` with at most one request. */
  async replenishVehicles(vehicleCount) {
    for (const vehicle of this.vehicles.values()) {
      if (vehicle.trackedCount < vehicle.points.length) continue;
      this.vehicles.delete(vehicle.id);
      this.arrivalCount++;
      this.#replacementCount++;
    }
    for (const id of [...this.vehicles.keys()].slice(vehicleCount)) this.vehicles.delete(id);

    const vacancyCount = vehicleCount - this.vehicles.size;
    if (this.#spareTrips.length < vacancyCount) {
      const count = Math.min(vehicleCount, MAX_TRIPS_PER_REQUEST);
      const { trips } = await sendRequest("example", { seed: this.#nextSeed, count });
      this.#nextSeed += count;
      this.#spareTrips.push(...trips);
    }
    for (const { points } of this.#spareTrips.splice(0, vacancyCount)) this.#addVehicle(points);
  }

  /** Send each vehicle's new fixes and `state`, in one request. */
  async advanceVehicles() {
    const items = [...this.vehicles.values()].map((vehicle) => ({
      id: vehicle.id,
      points: vehicle.points.slice(vehicle.trackedCount, vehicle.emittedCount),
      state: vehicle.state,
    }));
    for (const vehicle of await this.#sendTrackRequest({ vehicles: items })) {
      vehicle.trackedCount = vehicle.emittedCount;
      vehicle.emittedCount = Math.min(vehicle.emittedCount + 1, vehicle.points.length);
    }
  }

  /** Add `horizon` to one report. `horizon_m` applies to all vehicles of a request. */
  async fetchHorizon({ id, state }) {
    const body = { vehicles: [{ id, state }], horizon_m: HORIZON_M, geometry: true };
    await this.#sendTrackRequest(body);
  }

  /** A replacement starts at its origin. Others start in mid-trip, which staggers the arrivals. */
  #addVehicle(points) {
    const id = this.#nextId++;
    let emittedCount = 1;
    if (this.#replacementCount > 0) {
      this.#replacementCount--;
    } else {
      emittedCount = Math.ceil(points.length * ((id * GOLDEN_RATIO) % 1));
    }
    this.vehicles.set(id, { id, points, emittedCount, trackedCount: 0 });
  }

  /** Store each vehicle's new state and report, and return the vehicles that did not fail. */
  async #sendTrackRequest(body) {
    const response = await sendPrimaryRequest("track", body);
    this.modelVersion = response.model_version;
    const updatedVehicles = [];
    for (const report of response.vehicles) {
      const vehicle = this.vehicles.get(report.id);
      if (report.error) {
        this.#recoverVehicle(vehicle);
      } else {
        vehicle.state = report.state;
        vehicle.report = report;
        updatedVehicles.push(vehicle);
      }
    }
    return updatedVehicles;
  }

  /** Restart the trip without its `state`. A vehicle that failed without one is removed. */
  #recoverVehicle(vehicle) {
    this.errorCount++;
    if (vehicle.state === undefined) this.vehicles.delete(vehicle.id);
    vehicle.state = undefined;
    vehicle.trackedCount = 0;
  }
}
